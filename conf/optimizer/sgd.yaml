_target_: ipu_core.optimizers.sgd
lr: 0.03
weight_decay: 0.0
momentum: 0.9
decay_1d: true # false spares biases and norm weights the decay.
max_grad_norm: null # Clip the gradient, or with momentum the velocity, to this norm.
