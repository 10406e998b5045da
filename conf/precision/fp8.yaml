# Graphcore's F143 and F152 operands, with float16 results. Emulation only.
defaults:
  - mixed
  - _self_

products:
  activations: float8_e4m3fnuz
  weights: float8_e4m3fnuz
  gradients: float8_e5m2fnuz
  scaling: power_of_two
