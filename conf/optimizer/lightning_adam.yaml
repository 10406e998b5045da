defaults:
  - adam
  - _self_

lr: 0.01
