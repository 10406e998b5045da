defaults:
  - text
  - _self_

sequence_length: 1024
vocabulary_size: 50257
