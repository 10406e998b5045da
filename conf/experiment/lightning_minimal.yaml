# @package _global_
# Graphcore's smallest Lightning example.
defaults:
  - override /model: cnn
  - override /data: fashion_mnist_unit
  - override /ipu: single_b16
  - override /trainer: lightning
  - override /optimizer: lightning_adam
  - override /schedule: constant

epochs: 3
