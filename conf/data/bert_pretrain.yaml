defaults:
  - text
  - _self_

sequence_length: 128
vocabulary_size: 30522
