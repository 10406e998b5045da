micro_batch: 32 # Samples that the model sees at a time.
gradient_accumulation: 1 # Micro batches for each replica in one step.
device_iterations: 1 # Steps in one call.
replicas: 1 # Copies of the model, each with micro batches of its own.
stages: 1 # Pipeline stages, an IPU each.
stage_processes: 1 # Off the IPU, spread each replica's stages over so many processes, a device each.
layers_per_ipu: auto # The quickest split that fits. Or a list with an entry for each stage.
async_loading: false # Load batches ahead, in another process.
reduction: mean # Of the micro batches' gradients in a step: mean or sum.
embedding_serialization: 1 # Pieces of a language model's matmul over its vocabulary. More need less memory.
# The rest tunes an IPU's memory and compilation, and changes no result.
recomputation: stages # What a pipeline keeps for the backward pass: the ends of its stages, layers or half_layers.
optimizer_state: on_chip # Or off_chip.
optimizer_sharding: false # Spread the optimiser's state over the replicas.
memory_proportion: null # Of an IPU's memory, for a matmul's or convolution's scratch. A number, or one for each stage.
executable_cache: null # A folder that keeps compiled programs.
chip: GC200 # What memory and work are estimated for: GC200, Bow or C600.
report: false # Write execution_report.html. On an IPU, also switch on Poplar's own report.
strict: false # Make the emulation refuse what Graphcore's SDK would refuse, where it otherwise warns.
