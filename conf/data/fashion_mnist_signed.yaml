# Pixels from -1 to 1.
defaults:
  - fashion_mnist
  - _self_

mean: 0.5
std: 0.5
