# @package _global_
# The first phase of Graphcore's BERT-base pre-training, without next-sentence prediction. Give the text as data.root.
defaults:
  - override /model: bert_base
  - override /data: text
  - override /task: masked_language_model
  - override /precision: fp16_sr
  - override /optimizer: lamb
  - override /schedule: linear

epochs: 1000 # The schedule ends the run.

data:
  sequence_length: 128
  vocabulary_size: 30522

ipu:
  micro_batch: 32
  gradient_accumulation: 512
  replicas: 4
  stages: 4
  layers_per_ipu: [0, 4, 4, 4]
  recomputation: layers
  optimizer_state: off_chip
  memory_proportion: 0.25

precision:
  accumulators: auto
  partials: half
  loss_scale: 16384

optimizer:
  lr: 0.006
  weight_decay: 0.01
  decay_1d: false
  bias_correction: false

schedule:
  warmup_share: 0.28
  total_steps: 7038
