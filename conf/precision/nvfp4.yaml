# E2M1 operands in blocks of 16 with E4M3 scales, and bfloat16 results. Emulation only.
defaults:
  - bf16
  - _self_

products:
  activations: nvfp4
  weights: nvfp4
  gradients: nvfp4
