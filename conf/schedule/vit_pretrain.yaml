defaults:
  - cosine
  - _self_

warmup_steps: 10000
total_steps: 93600 # 300 epochs of ImageNet-1k.
