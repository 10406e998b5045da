defaults:
  - cosine
  - _self_

warmup_steps: 500
total_steps: 2000 # 400 epochs of CIFAR-10.
