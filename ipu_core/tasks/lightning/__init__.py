"""A user's whole LightningModule as the task."""
