# A small BERT, from scratch. Its vocabulary and its length are the data's.
_target_: ipu_core.models.hf.bert
layers: 4
config: # Any key of transformers' BertConfig.
  hidden_size: 96
  num_attention_heads: 4
  intermediate_size: 384
  hidden_dropout_prob: 0.0
  attention_probs_dropout_prob: 0.0
