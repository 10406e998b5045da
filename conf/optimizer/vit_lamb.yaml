# The ViT pre-training recipe's, for a global batch of 65,536.
defaults:
  - lamb
  - _self_

lr: 0.006
decay_1d: false
