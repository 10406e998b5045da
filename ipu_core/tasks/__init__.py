"""A module for each task: its loss, its weights, its scores, and how its outputs are decoded."""

from .classification import Classifier
from .multilabel import Multilabel
from .regression import Regression

__all__ = ["Classifier", "Multilabel", "Regression"]
