# Plain text, or a table with a text in each row. docs/text.md has the rules.
_target_: ipu_core.data.text
root: null # A text file, a folder of .txt files, or a CSV, TSV, JSON lines or Parquet file.
text: null # A table's column of texts. null is "text".
text_pair: null # A column of second texts.
target: null # The column to predict.
sequence_length: 128 # Tokens in a row. A table's longer texts are cut.
tokenizer: auto # The pretrained model's, or else bpe. Or bpe, characters, a name on the Hugging Face Hub, or a folder.
vocabulary_size: null # For bpe. null is 2048.
packing: auto # Let short texts share a row. auto does so for the architectures that are tested.
classes: null # The names, in the order of the model's outputs. null takes the target's, sorted.
label_separator: null # For task=multilabel: what stands between the labels in a cell.
decimal: null # point or comma, for a target such as 1,234 where the file does not show which it is.
split_column: split # If a table has it, its cells say train, val or test.
val_file: null
test_file: null
val_share: null # Where nothing else gives that split. null is 0.05 of plain text, and 0.2 of a table.
test_share: null # null gives no test split.
split_seed: 0 # Chooses the shares.
