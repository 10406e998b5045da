# Pixels from 0 to 1.
defaults:
  - cifar10
  - _self_

mean: 0.0
std: 1.0
