"""A small multilayer perceptron. It is plain PyTorch."""

from torch import Tensor, nn


class Net(nn.Module):
    """The table gives `features` and `classes`, and conf/model/net.yaml the rest."""

    def __init__(self, features: int, classes: int, width: int) -> None:
        super().__init__()
        # A pipeline shares out `layers` among its IPUs, and puts `head` on the last.
        self.layers = nn.Sequential(
            nn.Sequential(nn.Linear(features, width), nn.ReLU()),
            nn.Sequential(nn.Linear(width, width), nn.ReLU()),
        )
        self.head = nn.Linear(width, classes)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.layers(rows))
