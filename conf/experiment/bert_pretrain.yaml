# @package _global_
# The first phase of Graphcore's BERT-base pre-training, without next-sentence prediction. Give the text as data.root.
defaults:
  - override /model: bert_base
  - override /data: bert_pretrain
  - override /task: masked_language_model
  - override /ipu: bert_pretrain
  - override /precision: bert_pretrain
  - override /optimizer: bert_pretrain
  - override /schedule: bert_pretrain

epochs: 1000 # The schedule ends the run.
