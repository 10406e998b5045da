# @package _global_
# Graphcore's pre-training of GPT-2 small. Give the text as data.root.
defaults:
  - override /model: gpt2_small
  - override /data: text
  - override /task: language_model
  - override /precision: fp16_sr
  - override /optimizer: adamw
  - override /schedule: cosine

epochs: 20

data:
  sequence_length: 1024
  vocabulary_size: 50257

ipu:
  micro_batch: 1
  gradient_accumulation: 2048
  replicas: 4
  stages: 4
  layers_per_ipu: [0, 4, 4, 4]
  recomputation: layers
  optimizer_state: off_chip
  memory_proportion: 0.15
  embedding_serialization: 4

precision:
  accumulators: auto
  momentum: float16
  partials: half
  loss_scale: 50000

optimizer:
  lr: 1.5e-4
  weight_decay: 0.0
  eps: 1.0e-6

schedule:
  warmup_share: 0.01
