_target_: ipu_core.optimizers.adamw
lr: 0.003 # The peak learning rate.
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1.0e-8
decay_1d: true # false spares biases and norm weights the decay.
max_grad_norm: null # Clip the gradient to this norm.
