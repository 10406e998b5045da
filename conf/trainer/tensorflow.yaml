_target_: ipu_core.trainers.TensorFlowTrainer
