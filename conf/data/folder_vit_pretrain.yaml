# The data side of Graphcore's ViT pre-training recipe, with our own policy in the place of AutoAugment's.
defaults:
  - folder_vit_finetune
  - _self_

auto_augment: true
