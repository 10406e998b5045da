defaults:
  - vit_b16
  - _self_

pretrained: google/vit-base-patch16-224
