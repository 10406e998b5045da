_target_: ipu_core.models.ResNet
layers: 8 # The depth, 6N + 2, for 3N blocks.
