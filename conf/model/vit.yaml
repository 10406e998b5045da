_target_: ipu_core.models.ViT
layers: 4 # Encoder layers.
width: 64
heads: 4
mlp_width: 128
patch_size: null # In pixels. null cuts the image into 4 x 4 patches.
dropout: 0.0
