defaults:
  - single
  - _self_

micro_batch: 8
replicas: 4
