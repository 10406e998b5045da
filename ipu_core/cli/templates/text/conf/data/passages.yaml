defaults:
  - text # ipu-core's reader of texts, with all its keys. It fits a tokenizer to the training rows.
  - _self_

root: data/passages.csv # A fifth of the rows are held out for validation.
text: text # The column to read.
target: novel # The column to predict.
sequence_length: 128 # Longer texts are cut to so many tokens.
