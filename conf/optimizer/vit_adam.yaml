# The ViT pre-training recipe's.
defaults:
  - adam
  - _self_

lr: 0.001
weight_decay: 0.004
decay_1d: false
