defaults:
  - vit_pretrain
  - _self_

momentum: float16
loss_scale: 1
