# @package _global_
# A few steps of any config, to see that it runs. Keys on the command line still win.
smoke: true # Synthetic images stand in for our image data sets, and text_mini for text that is not given.
epochs: 1
max_steps: 3
weights_from: null

ipu:
  micro_batch: smallest
  gradient_accumulation: smallest
  device_iterations: 1

schedule:
  warmup_steps: 0
  total_steps: null

require:
  min_val_accuracy: null
  max_val_loss: null
  min: null
  max: null
