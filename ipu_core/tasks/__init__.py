"""A module for each task: its loss, its weights, its scores, and how its outputs are decoded."""

from .classification import Classifier
from .language_model import LanguageModel, MaskedLanguageModel
from .multilabel import Multilabel
from .regression import Regression
from .token_classification import TokenClassifier

__all__ = ["Classifier", "LanguageModel", "MaskedLanguageModel", "Multilabel", "Regression", "TokenClassifier"]
