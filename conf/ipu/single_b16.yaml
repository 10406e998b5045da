defaults:
  - single
  - _self_

micro_batch: 16
