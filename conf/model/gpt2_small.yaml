# GPT-2 small as Graphcore pre-trains it.
defaults:
  - gpt2
  - _self_

layers: 12
config:
  vocab_size: 50272 # GPT-2's 50,257, padded so that it splits evenly.
  n_positions: 1024
  n_embd: 768
  n_head: 12
  embd_pdrop: 0.1
  attn_pdrop: 0.1
  resid_pdrop: 0.1
