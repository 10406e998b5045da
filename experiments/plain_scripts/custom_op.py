"""A PopTorch loop whose activation is a C++ custom op. Build it first, with `make -C ops`."""

import argparse
import ctypes

import fashion
import poptorch
import torch
from torch import nn


class LeakyRelu(nn.Module):
    def __init__(self, alpha=0.01):
        super().__init__()
        self.alpha = alpha

    def forward(self, x):
        return poptorch.custom_op([x], "LeakyRelu", "custom.ops", 1, [x], attributes={"alpha": self.alpha})[0]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.Conv2d(1, 32, 3), nn.MaxPool2d(2), LeakyRelu()
        second = nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), LeakyRelu()
        self.layers = nn.Sequential(
            *first, *second, nn.Flatten(), nn.Linear(1600, 256), LeakyRelu(0.005), nn.Linear(256, 10)
        )

    def forward(self, images, labels=None):
        logits = self.layers(images)
        return logits if labels is None else nn.functional.cross_entropy(logits, labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", default="ops/build/custom_ops.so", help="on an IPU, ops/build/popart_ops.so")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--rate", type=float, default=0.001)
    parser.add_argument("--samples", type=int)
    args = parser.parse_args()

    ctypes.cdll.LoadLibrary(args.library)
    options = poptorch.Options().randomSeed(1)
    model = Classifier()
    training = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=args.rate))
    loader = poptorch.DataLoader(options, fashion.load("train", args.samples, signed=True), 16, shuffle=True)
    for epoch in range(args.epochs):
        losses = torch.stack([training(images, labels) for images, labels in loader])
        print(f"Epoch {epoch + 1}: loss {losses.mean():.3f}")
    training.detachFromDevice()

    images, labels = fashion.load("val", signed=True).tensors
    logits = poptorch.inferenceModel(model.eval(), poptorch.Options().deviceIterations(20))(images)
    print(f"Validation accuracy: {(logits.argmax(1) == labels).float().mean():.3f}")
