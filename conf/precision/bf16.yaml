# bfloat16 with float32 weights. Emulation only.
defaults:
  - fp32
  - _self_

compute: bfloat16
