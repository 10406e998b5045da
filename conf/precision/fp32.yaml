compute: float32 # Of activations and their gradients.
weights: float32
accumulators: float32 # Of the gradients summed over micro batches and replicas. auto follows the weights.
momentum: float32 # Of SGD's velocity, or Adam's and LAMB's first moment.
stochastic_rounding: false
partials: float # The running sums inside matmuls and convolutions: float or half.
loss_scale: 1 # A number, or auto.
exceptions: false # Stop at an overflow, a division by zero or an invalid operation.
