# The schedulers of a LightningModule's configure_optimizers, with optimizer=own.
defaults:
  - constant
  - _self_

decay: own
