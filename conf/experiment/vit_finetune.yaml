# @package _global_
# Graphcore's ViT fine-tuning on CIFAR-10. Give the images as data.root.
defaults:
  - override /model: vit_b16_finetune
  - override /data: folder_vit_finetune
  - override /ipu: vit_finetune
  - override /precision: vit_finetune
  - override /trainer: poptorch
  - override /optimizer: vit_sgd
  - override /schedule: vit_finetune

seed: 42
epochs: 400

checkpoint:
  every_steps: 500
