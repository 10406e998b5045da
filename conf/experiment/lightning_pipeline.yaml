# @package _global_
# Graphcore's pipelined Lightning example.
defaults:
  - override /model: cnn
  - override /data: fashion_mnist_unit
  - override /ipu: lightning_pipeline
  - override /trainer: lightning
  - override /optimizer: lightning_adam
  - override /schedule: constant

epochs: 1
