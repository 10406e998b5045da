# ViT-B/16.
defaults:
  - vit
  - _self_

layers: 12
width: 768
heads: 12
mlp_width: 3072
patch_size: 16
dropout: 0.1
