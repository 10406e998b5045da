defaults:
  - adamw
  - _self_

lr: 1.5e-4
weight_decay: 0.0
eps: 1.0e-6
