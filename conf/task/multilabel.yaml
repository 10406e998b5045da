# Each sample has any number of labels. The loss is binary cross entropy, averaged over the labels.
_target_: ipu_core.tasks.Multilabel
threshold: 0.5 # The least probability at which a label counts as predicted, for f1 and for `predict`.
metrics: null # More scores, from torchmetrics: {NAME: {_target_: CLASS, ARGUMENT: VALUE}}.
