defaults:
  - single
  - _self_

micro_batch: 16
gradient_accumulation: 4
stages: 2
