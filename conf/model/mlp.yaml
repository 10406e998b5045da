_target_: ipu_core.models.MLP
layers: 2 # Residual layers, each of two linear ones with a ReLU between.
width: 64
dropout: 0.0
