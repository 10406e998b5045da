_target_: text.Passages
file: sums.txt
length: 32
