# @package _global_
defaults:
  - override /model: net
  - override /data: machines

epochs: 10
