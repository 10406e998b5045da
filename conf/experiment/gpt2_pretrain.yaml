# @package _global_
# Graphcore's pre-training of GPT-2 small. Give the text as data.root.
defaults:
  - override /model: gpt2_small
  - override /data: gpt2_pretrain
  - override /task: language_model
  - override /ipu: gpt2_pretrain
  - override /precision: gpt2_pretrain
  - override /optimizer: gpt2_pretrain
  - override /schedule: gpt2_pretrain

epochs: 20
