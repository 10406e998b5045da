"""Keras twins of the PyTorch models: the same arguments, the same function, and weights under the same names.

They take channels-last images, follow Keras's dtype policy, and keep to what both Keras 2.6 and Keras 3 have.
"""

from .cnn import CNN
from .layers import Staged
from .resnet import ResNet
from .vit import ViT

__all__ = ["CNN", "ResNet", "Staged", "ViT"]
