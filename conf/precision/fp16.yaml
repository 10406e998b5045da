# Graphcore's 16.16, rounding to nearest.
defaults:
  - mixed
  - _self_

weights: float16
