# The loaders of the model itself, which is a LightningModule with train_dataloader.
_target_: ipu_core.data.own
