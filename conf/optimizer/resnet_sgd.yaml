# The rounding recipe's.
defaults:
  - sgd
  - _self_

lr: 0.01
