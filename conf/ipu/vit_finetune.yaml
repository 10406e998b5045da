defaults:
  - vit_pretrain
  - _self_

micro_batch: 17
reduction: mean
recomputation: layers
