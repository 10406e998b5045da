# To be trained from scratch.
defaults:
  - vit_b16
  - _self_

attention_dropout: 0.1
head: tanh
init: pretraining
