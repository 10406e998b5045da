defaults:
  - fp16_sr
  - _self_

accumulators: auto
momentum: float16
partials: half
loss_scale: 50000
