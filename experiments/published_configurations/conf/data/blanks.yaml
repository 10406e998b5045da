_target_: bert.Blanks
length: 128
