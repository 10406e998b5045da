_target_: ipu_core.optimizers.lamb
lr: 0.01
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1.0e-6
bias_correction: true
decay_1d: true # false spares biases and norm weights the decay and the trust ratio.
