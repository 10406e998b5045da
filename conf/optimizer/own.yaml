# What a LightningModule's configure_optimizers gives.
_target_: ipu_core.optimizers.own
