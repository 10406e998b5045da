# The OCP's E4M3 and E5M2 operands, with bfloat16 results. Emulation only.
defaults:
  - bf16
  - _self_

products:
  activations: float8_e4m3fn
  weights: float8_e4m3fn
  gradients: float8_e5m2
  scaling: exact
