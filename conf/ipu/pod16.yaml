defaults:
  - single
  - _self_

micro_batch: 4
gradient_accumulation: 8
replicas: 4
stages: 4
