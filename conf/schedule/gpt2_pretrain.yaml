defaults:
  - cosine
  - _self_

warmup_share: 0.01
