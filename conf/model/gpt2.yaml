# A small GPT-2, from scratch. Its vocabulary and its length are the data's.
_target_: ipu_core.models.hf.gpt2
layers: 4
config: # Any key of transformers' GPT2Config.
  n_embd: 64
  n_head: 2
  activation_function: gelu_pytorch_tanh # GPT-2's own, as one operation.
  embd_pdrop: 0.0
  attn_pdrop: 0.0
  resid_pdrop: 0.0
