# @package _global_
# Graphcore's stochastic rounding tutorial.
defaults:
  - override /model: resnet
  - override /data: cifar10_unit
  - override /ipu: single
  - override /precision: fp16_sr
  - override /trainer: tensorflow
  - override /optimizer: resnet_sgd
  - override /schedule: constant

epochs: 5
