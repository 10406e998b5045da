# Each sample has one class. The loss is cross entropy.
_target_: ipu_core.trainers.Classifier
class_weights: null # balanced, a list with a weight for each class, or a map by name such as {spam: 5}.
label_smoothing: null # The share of each label that is spread over all classes, such as 0.1.
metrics: null # More scores, from torchmetrics: {NAME: {_target_: CLASS, ARGUMENT: VALUE}}.
