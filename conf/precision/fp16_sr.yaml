# Graphcore's 16.16, rounding stochastically.
defaults:
  - fp16
  - _self_

stochastic_rounding: true
