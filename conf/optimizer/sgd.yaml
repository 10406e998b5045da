_target_: ipu_core.optimizers.sgd
lr: 0.03
weight_decay: 0.0
momentum: 0.9
