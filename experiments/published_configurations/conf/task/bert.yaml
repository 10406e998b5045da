_target_: bert.loss
