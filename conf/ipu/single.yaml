micro_batch: 32 # Samples that the model sees at a time.
gradient_accumulation: 1 # Micro batches for each replica in one step.
device_iterations: 1 # Steps in one call.
replicas: 1
stages: 1 # Pipeline stages, an IPU each.
layers_per_ipu: auto # Or a list with an entry for each stage.
async_loading: false # Load batches ahead, in another process.
