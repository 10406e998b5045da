"""`experiment=custom_op` as a plain PyTorch loop, with torch's own leaky ReLU."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ipu_core.data import Split, fashion_mnist
from ipu_core.data.order import training_rows

BATCH, EPOCHS, RATE, SEED = 16, 5, 0.001, 0


def tensors(split: Split) -> tuple[Tensor, Tensor]:
    return torch.tensor(split.images) / 127.5 - 1, torch.tensor(split.labels).long()


def main() -> None:
    data = fashion_mnist(root=None, mean=0.5, std=0.5)
    (images, labels), (val_images, val_labels) = tensors(data.train), tensors(data.val)
    torch.manual_seed(SEED)
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.MaxPool2d(2), nn.LeakyReLU(0.01)),
        *(nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), nn.LeakyReLU(0.01)),
        *(nn.Flatten(), nn.Linear(64 * 5 * 5, 256), nn.LeakyReLU(0.005), nn.Linear(256, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for epoch in range(EPOCHS):
        for rows in torch.tensor(training_rows(len(labels), SEED, epoch)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            predictions = torch.cat([model(part).argmax(dim=1) for part in val_images.split(100)])
        print(f"epoch {epoch + 1}  val_accuracy {(predictions == val_labels).float().mean():.4f}")


if __name__ == "__main__":
    main()
