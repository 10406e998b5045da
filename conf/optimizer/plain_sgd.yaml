# The custom op recipe's.
defaults:
  - sgd
  - _self_

lr: 0.001
momentum: 0.0
