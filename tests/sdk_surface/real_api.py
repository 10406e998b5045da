"""What Graphcore's PopTorch 3.3, popdist and Lightning's IPUStrategy are known to have, of the kinds that we might use.

Add a line only from their own documentation or source, and never because our portable implementation has it.
A name without brackets is only read. `_` is an argument whose keyword we do not know, and so must not use.
"""

import re

_STATE_TYPES = "loss_scaling, accum_type, first_order_momentum_accum_type, second_order_momentum_accum_type"
_ADAM = f"params, lr, betas, eps, weight_decay, amsgrad, {_STATE_TYPES}, max_grad_norm"

_API = f"""
__version__ Error RecoverableError UnrecoverableError
ipuHardwareIsAvailable(num_ipus) ipuHardwareVersion() isRunningOnIpu() setLogLevel(_)
registerPreCompileHook(_) registerPostCompileHook(_)
trainingModel(model, options, optimizer) inferenceModel(model, options)
identity_loss(x, reduction) recomputationCheckpoint(*tensors)
serializedMatMul(lhs, rhs, mode, factor, keep_precision) MatMulSerializationMode.OutputChannels
custom_op(inputs, name, domain, domain_version, example_outputs, attributes)
BeginBlock(layer_to_call, user_id, ipu_id) Block(user_id, ipu_id) removeBlocks(_)
PipelinedExecution(*stages) ShardedExecution(*stages) AutoStage.SameAsIpu AutoStage.AutoIncrement
OutputMode.All OutputMode.Final OutputMode.Sum OutputMode.EveryN OutputMode.Default
ReductionType.Mean ReductionType.Sum MeanReductionStrategy.Post MeanReductionStrategy.Running
DataLoaderMode.Sync DataLoaderMode.Async DataLoaderMode.AsyncRebatched

Options() Options.clone() Options.deviceIterations(_) Options.replicationFactor(_) Options.randomSeed(_)
Options.outputMode(_, output_return_period) Options.setExecutionStrategy(_) Options.autoRoundNumIPUs(_)
Options.broadcastBuffers(_) Options.enableExecutableCaching(_) Options.setAvailableMemoryProportion(_)
Options.enableProfiling(_) Options.device_iterations Options.replication_factor Options.random_seed
Options.Training.gradientAccumulation(_) Options.Training.gradient_accumulation
Options.Training.accumulationAndReplicationReductionType(_) Options.Training.setAutomaticLossScaling(_)
Options.Training.setMeanAccumulationAndReplicationReductionStrategy(_)
Options.Precision.enableStochasticRounding(_) Options.Precision.setPartialsType(_)
Options.Precision.enableFloatingPointExceptions(_)
Options.Distributed.configureProcessId(_, _) Options.Distributed.disable()
Options.Distributed.processId Options.Distributed.numProcesses
Options.TensorLocations.setOptimizerLocation(_) Options.TensorLocations.setWeightLocation(_)
Options.TensorLocations.setActivationLocation(_) Options.TensorLocations.setAccumulatorLocation(_)
TensorLocationSettings() TensorLocationSettings.useOnChipStorage(_)
TensorLocationSettings.useReplicatedTensorSharding(_)

DataLoader(options, dataset, batch_size, shuffle, num_workers, drop_last, persistent_workers,
  auto_distributed_partitioning, mode, async_options, rebatched_worker_size, batch_sampler,
  sampler, collate_fn, worker_init_fn, generator, prefetch_factor)
DataLoader.async_options(buffer_size, miss_sleep_time_in_ms, load_indefinitely, early_preload, sharing_strategy)
DataLoader.terminate() DataLoader.combinedBatchSize DataLoader.options

PoplarExecutor.compile(*inputs) PoplarExecutor.setOptimizer(_) PoplarExecutor.destroy() PoplarExecutor.isCompiled()
PoplarExecutor.attachToDevice() PoplarExecutor.detachFromDevice() PoplarExecutor.isAttachedToDevice()
PoplarExecutor.rng_state PoplarExecutor.copyWeightsToHostIfNeeded()
PoplarExecutor.copyWeightsToDevice() PoplarExecutor.copyWeightsToHost() PoplarExecutor.model PoplarExecutor.options

optim.SGD(params, lr, momentum, dampening, weight_decay, nesterov, maximize, foreach, differentiable, loss_scaling,
  velocity_scaling, use_combined_accum, accum_type, velocity_accum_type, max_grad_norm)
optim.Adam({_ADAM}, foreach, maximize, capturable, differentiable, fused)
optim.AdamW({_ADAM}, foreach, maximize, capturable, differentiable, fused, bias_correction)
optim.RMSprop(params, lr, alpha, eps, weight_decay, momentum, centered, foreach, maximize, differentiable,
  {_STATE_TYPES}, use_tf_variant)
optim.LAMB(params, lr, betas, eps, weight_decay, bias_correction, max_weight_norm, {_STATE_TYPES})
optim.Optimizer.param_groups optim.Optimizer.defaults optim.Optimizer.state_dict() optim.Optimizer.load_state_dict(_)
optim.Optimizer.loss_scaling optim.Optimizer.accum_type optim.Optimizer.velocity_accum_type
optim.Optimizer.first_order_momentum_accum_type optim.Optimizer.second_order_momentum_accum_type
optim.Optimizer.use_combined_accum optim.Optimizer.max_grad_norm optim.Optimizer.bias_correction
optim.Optimizer.use_tf_variant optim.Optimizer.variable_attrs

IPUStrategy(accelerator, device_iterations, autoreport, autoreport_dir, parallel_devices, cluster_environment,
  checkpoint_io, precision_plugin, training_opts, inference_opts)
IPUStrategy.poptorch_models

popdist.isPopdistEnvSet() popdist.init() popdist.getNumInstances() popdist.getInstanceIndex()
popdist.getNumTotalReplicas() popdist.getNumLocalReplicas() popdist.poptorch.Options(ipus_per_replica)
"""
_ARGUMENTS = {name: re.findall(r"[*\w]+", inside) for name, inside in re.findall(r"([\w.]+)(?:\((.*?)\))?", _API, re.S)}


def excess(name, positional=0, keywords=()):
    """What of this use the real API lacks."""
    if name not in _ARGUMENTS:
        return [] if any(known.startswith(f"{name}.") for known in _ARGUMENTS) else [name]
    known = _ARGUMENTS[name]
    found = [f"{name}({keyword}=)" for keyword in keywords if keyword not in known]
    if positional > len(known) and not any(each.startswith("*") for each in known):
        found.append(f"{name} with {positional} arguments")
    return found
