# The data side of Graphcore's ViT fine-tuning recipe.
defaults:
  - folder
  - _self_

image_size: 224
eval_resize: 256
random_crop: 0.05
