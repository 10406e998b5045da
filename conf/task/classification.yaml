# Cross entropy and accuracy.
_target_: ipu_core.trainers.Classifier
