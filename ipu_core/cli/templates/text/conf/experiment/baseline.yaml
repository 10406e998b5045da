# @package _global_
defaults:
  - override /model: net
  - override /data: passages

epochs: 6
