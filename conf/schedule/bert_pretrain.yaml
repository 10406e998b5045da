defaults:
  - linear
  - _self_

warmup_share: 0.28
total_steps: 7038
