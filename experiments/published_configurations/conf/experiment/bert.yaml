# @package _global_
# BERT-large's pre-training. The other BERT rows are overrides of it.
defaults:
  - override /model: bert_large
  - override /data: blanks
  - override /task: bert
  - override /precision: vit_pretrain # 16.16, with half partials and accumulators.
  - override /optimizer: lamb

ipu:
  micro_batch: 8
  gradient_accumulation: 2048
  replicas: 4
  stages: 4
  layers_per_ipu: [3, 7, 7, 7]
  recomputation: layers
  optimizer_state: off_chip
  memory_proportion: [0.15, 0.25, 0.25, 0.25]
