# @package _global_
defaults:
  - override /model: transformer
  - override /data: passages
  - override /task: next_character

optimizer:
  lr: 0.01
