defaults:
  - single
  - _self_

micro_batch: 64
gradient_accumulation: 8
device_iterations: 50
stages: 4
layers_per_ipu: [1, 2, 1, 3] # For model=cnn: new stages start at parts 1, 3 and 4.
async_loading: true
report: true
