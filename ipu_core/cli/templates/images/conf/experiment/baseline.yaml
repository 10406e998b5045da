# @package _global_
defaults:
  - override /model: net
  - override /data: clothes

epochs: 8
