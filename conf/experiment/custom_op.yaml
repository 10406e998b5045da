# @package _global_
# Graphcore's custom op example.
defaults:
  - override /model: leaky_cnn
  - override /data: fashion_mnist_signed
  - override /ipu: single_b16
  - override /trainer: poptorch
  - override /optimizer: plain_sgd
  - override /schedule: constant

epochs: 5
