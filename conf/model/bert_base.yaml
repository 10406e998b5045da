# BERT-base as Graphcore pre-trains it.
defaults:
  - bert
  - _self_

layers: 12
config:
  vocab_size: 30522
  max_position_embeddings: 512
  hidden_size: 768
  num_attention_heads: 12
  intermediate_size: 3072
  hidden_dropout_prob: 0.1
  layer_norm_eps: 1.0e-3
