# CIFAR-10 as Graphcore's ViT fine-tuning recipe reads it.
defaults:
  - cifar10
  - _self_

image_size: 224
eval_resize: 256
random_crop: 0.05
