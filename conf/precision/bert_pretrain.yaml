defaults:
  - fp16_sr
  - _self_

accumulators: auto
partials: half
loss_scale: 16384
