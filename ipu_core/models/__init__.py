"""Plain networks. They know nothing of placement, precision or Hydra.

Each is built from the data's `classes`, and its `features` or its `channels` and `image_size` (a side, or height and
width). It has `layers`: the modules that `ipu.layers_per_ipu` counts, in the order they run. What runs after them is
its `head`, if it has one.
"""

from .cnn import CNN
from .leaky_cnn import LeakyCNN
from .mlp import MLP
from .resnet import ResNet
from .vit import ViT

__all__ = ["CNN", "MLP", "LeakyCNN", "ResNet", "ViT"]
