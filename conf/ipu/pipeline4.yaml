defaults:
  - single
  - _self_

micro_batch: 8
gradient_accumulation: 16
stages: 4
