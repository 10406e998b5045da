# E4M3 operands in blocks of 32, with bfloat16 results. Emulation only.
defaults:
  - bf16
  - _self_

products:
  activations: mxfp8
  weights: mxfp8
  gradients: mxfp8
