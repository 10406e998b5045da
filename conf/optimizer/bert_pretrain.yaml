defaults:
  - lamb
  - _self_

lr: 0.006
weight_decay: 0.01
decay_1d: false
bias_correction: false
