# Graphcore's 16.32.
defaults:
  - fp32
  - _self_

compute: float16
loss_scale: 256
