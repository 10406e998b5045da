# @package _global_
# Graphcore's ViT pre-training on ImageNet-1k. Give the images as data.root.
defaults:
  - override /model: vit_b16_pretrain
  - override /data: folder_vit_pretrain
  - override /ipu: vit_pretrain
  - override /precision: vit_pretrain
  - override /trainer: poptorch
  - override /optimizer: vit_adam
  - override /schedule: vit_pretrain

seed: 42
epochs: 300
mixup_alpha: 0.5

checkpoint:
  every_steps: 500
