_target_: text.next_character
