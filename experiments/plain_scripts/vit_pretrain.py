"""A small vision transformer over four IPUs: float16 with stochastic rounding, mixup and a cosine schedule."""

import argparse
import math

import fashion
import horovod.torch as hvd
import popart
import popdist
import popdist.poptorch
import poptorch
import torch
from torch import nn

ACCUMULATION = 8


class ViT(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images, labels=None, share=None):
        if labels is not None:
            images = share * images + (1 - share) * images.roll(1, 0)
        x = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        for layer in self.layers:
            x = poptorch.recomputationCheckpoint(layer(x))
        logits = self.head(x.mean(1))
        if labels is None:
            return logits
        own, other = (nn.functional.cross_entropy(logits, each) for each in (labels, labels.roll(1)))
        return poptorch.identity_loss(share * own + (1 - share) * other, "none")


def training_options():
    options = popdist.poptorch.Options(ipus_per_replica=4) if popdist.isPopdistEnvSet() else poptorch.Options()
    options.randomSeed(42).outputMode(poptorch.OutputMode.All).enableExecutableCaching("cache")
    options.setAvailableMemoryProportion({f"IPU{ipu}": 0.3 for ipu in range(4)})
    options.Training.gradientAccumulation(ACCUMULATION)
    options.Precision.enableStochasticRounding(True)
    options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
    schedule = popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized
    options._Popart.set("accumulateOuterFragmentSettings.schedule", int(schedule))
    return options


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--samples", type=int)
    args = parser.parse_args()

    hvd.init()
    options = training_options()
    model = ViT().half()
    for ipu, layer in enumerate(model.layers):
        poptorch.BeginBlock(layer, ipu_id=ipu)
    images = fashion.load("train", args.samples, signed=True)
    loader = poptorch.DataLoader(options, images, 8, shuffle=True, mode=poptorch.DataLoaderMode.AsyncRebatched)
    optimizer = poptorch.optim.Adam(model.parameters(), lr=0.005, loss_scaling=128.0, accum_type=torch.half)
    calls = args.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda call: (1 + math.cos(math.pi * call / calls)) / 2)
    training = poptorch.trainingModel(model, options, optimizer)

    for epoch in range(args.epochs):
        losses = []
        for images, labels in loader:
            shares = torch.distributions.Beta(0.5, 0.5).sample().expand(ACCUMULATION * options.replication_factor)
            losses.append(training(images.half(), labels, shares.half()).float().mean())
            schedule.step()
            training.setOptimizer(optimizer)
        loss = hvd.allreduce(torch.stack(losses).mean(), average=True)
        if hvd.rank() == 0:
            print(f"Epoch {epoch + 1}: loss {loss:.3f}")
    training.detachFromDevice()

    images, labels = fashion.load("val", signed=True).tensors
    logits = poptorch.inferenceModel(model.eval(), poptorch.Options().deviceIterations(20))(images.half())
    print(f"Validation accuracy: {(logits.argmax(1) == labels).float().mean():.3f}")
