# An event file for TensorBoard, in the run's folder.
defaults:
  - local
  - _self_

tensorboard: true
