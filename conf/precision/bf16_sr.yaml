# bfloat16 weights too, rounding stochastically. Emulation only.
defaults:
  - bf16
  - _self_

weights: bfloat16
stochastic_rounding: true
