# E2M1 operands in blocks of 32, with bfloat16 results. Emulation only.
defaults:
  - bf16
  - _self_

products:
  activations: mxfp4
  weights: mxfp4
  gradients: mxfp4
