defaults:
  - single
  - _self_

micro_batch: 8
gradient_accumulation: 128
replicas: 4
stages: 4
async_loading: true
reduction: sum
recomputation: half_layers
optimizer_state: off_chip
optimizer_sharding: true
memory_proportion: 0.3
