# @package _global_
defaults:
  - override /model: classifier
  - override /data: spirals
  - override /trainer: lightning
  - override /optimizer: own # The module's configure_optimizers, with its scheduler.
  - override /schedule: own

epochs: 10
