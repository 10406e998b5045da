# Each sample has a number.
_target_: ipu_core.tasks.Regression
loss: mse # mse, l1 or huber, of the standardised target.
metrics: null # More scores, from torchmetrics: {NAME: {_target_: CLASS, ARGUMENT: VALUE}}.
