# @package _global_
defaults:
  - override /model: text_module
  - override /data: passages
  - override /trainer: lightning
  - override /optimizer: own
