# The ViT fine-tuning recipe's.
defaults:
  - sgd
  - _self_

decay_1d: false
