# The first four take any scalar format: float32, float16, bfloat16, float8_e4m3fn, e6m9 and so on.
compute: float32 # Of activations and their gradients.
weights: float32 # Of the weights that the optimiser updates.
accumulators: float32 # Of the gradients summed over micro batches and replicas. auto follows the weights.
momentum: float32 # Of SGD's velocity, or Adam's and LAMB's first moment.
stochastic_rounding: false # Round up or down at random, so that the result is right on average.
partials: float # The running sums inside matmuls and convolutions: float or half.
loss_scale: 1 # A number, or auto.
exceptions: false # Stop at an overflow, a division by zero or an invalid operation.
layers: null # Patterns of module names, each with its own format: {head: float32, layers.*.mlp: mxfp4}.
products: # The operands of matmuls and convolutions: a scalar or block format. null leaves one as it was computed.
  activations: null
  weights: null
  gradients: null
  scaling: none # Of each tensor in a scalar format of 8 bits or fewer: none, power_of_two or exact.
  history: 0 # Scale by the largest magnitude of so many earlier steps. 0 takes the tensor's own.
  stochastic: all # The operands that stochastic_rounding applies to: all or gradients.
