defaults:
  - single
  - _self_

micro_batch: 32
gradient_accumulation: 512
replicas: 4
stages: 4
layers_per_ipu: [0, 4, 4, 4]
recomputation: layers
optimizer_state: off_chip
memory_proportion: 0.25
