defaults:
  - single
  - _self_

micro_batch: 1
gradient_accumulation: 2048
replicas: 4
stages: 4
layers_per_ipu: [0, 4, 4, 4]
recomputation: layers
optimizer_state: off_chip
memory_proportion: 0.15
embedding_serialization: 4
