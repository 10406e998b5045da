"""A model and a layout from a seed."""

import dataclasses
import random

import torch
from model_draws import DRAWS, Drawing, fitted
from model_layers import CLASSES, LAYERS, LOSSES
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from ipu_core.portable import poptorch

REENTRANT = {"use_reentrant": True} if torch.__version__ >= "2.1" else {}  # Torch 2.0 has no choice in a sequence.
SLOW_TO_TRACE = {"our cnn", "our resnet", "our vit", "lstm", "gru", "rnn", "transformer layer", "multi-head attention"}
WRAPPERS = {
    "checkpoint": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "reentrant checkpoint": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "nested checkpoints": lambda f, x: checkpoint(
        lambda y: checkpoint(f, y, use_reentrant=True), x, use_reentrant=False
    ),
    "checkpoint_sequential": lambda f, x: checkpoint_sequential([f, nn.Identity()], 2, x, **REENTRANT),
    "recomputationCheckpoint": lambda f, x: poptorch.recomputationCheckpoint(f(x)),
}
# Each takes poptorch.optim or torch.optim. Adam's eps is large, or it would blow a gradient's last bits up to a step.
OPTIMIZERS = {
    "SGD": lambda optim, weights: torch.optim.SGD(weights, lr=0.05),
    "momentum": lambda optim, weights: optim.SGD(weights, lr=0.03, momentum=0.8, weight_decay=0.01),
    "AdamW": lambda optim, weights: optim.AdamW(weights, lr=0.02, eps=0.1, weight_decay=0.1),
}


@dataclasses.dataclass
class Case:
    seed: int
    pieces: list  # Names of layers, and pairs of a random operation and its source.
    wrappers: list  # A name or None for each piece.
    loss: str = "cross entropy"
    optimizer: str = "SGD"
    shape: tuple = (4, 4, 4)
    micro_batch: int = 2
    accumulation: int = 2
    iterations: int = 1
    replicas: int = 1
    stages: int = 1
    calls: int = 3
    mean: bool = True
    half: bool = False
    training: bool = True

    @property
    def micro_batches(self):
        return self.iterations * self.accumulation * self.replicas


def _random_piece(rng):
    if rng.random() < 0.2:
        return rng.choice(DRAWS)
    return rng.choices(list(LAYERS), [0.25 if name in SLOW_TO_TRACE else 1 for name in LAYERS])[0]


def random_case(seed):
    rng = random.Random(seed)
    pieces = [_random_piece(rng) for _ in range(rng.choice([1, 1, 2, 2, 3]))]
    stages = min(rng.choice([1, 1, 1, 2, 2, 3]), len(pieces) + 1)
    half = rng.random() < 0.15
    return Case(
        seed,
        pieces,
        wrappers=[rng.choice(list(WRAPPERS)) if rng.random() < 0.2 else None for _ in pieces],
        loss=rng.choice(list(LOSSES)),
        optimizer="SGD" if half else rng.choice(list(OPTIMIZERS)),  # Half moments are no match for float32's.
        shape=rng.choice([(4, 4, 4), (4, 6, 4), (16, 4, 6)]),
        micro_batch=rng.randint(1, 3),
        accumulation=2 * stages - 1 + rng.randint(0, 3 - stages),
        iterations=rng.choice([1, 1, 2]),
        replicas=rng.choice([1, 1, 2]),
        stages=stages,
        mean=rng.random() < 0.8,
        half=half,
    )


@dataclasses.dataclass
class Tape:
    """The random numbers of one micro batch."""

    draws: list
    replaying: bool


def contiguous_both_ways(x):
    """Eager's own batch norm has a wrong gradient for some strides of a single channels-last image."""
    x = x.contiguous()
    if x.requires_grad:
        x.register_hook(torch.Tensor.contiguous)
    return x


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(case.seed)
        self.case = case
        self.stem = nn.Conv2d(2, case.shape[0], 1)
        self.pieces = nn.ModuleList(
            LAYERS[piece](*case.shape) if isinstance(piece, str) else Drawing(*piece) for piece in case.pieces
        )
        self.head = nn.Linear(torch.Size(case.shape).numel(), CLASSES)

    def forward(self, x, targets, labels, draws=None, disturb=None):
        """Given `draws`, this is the reference. It replays them, and leaves out the wrappers."""
        tape = Tape(list(draws or ()), replaying=draws is not None)
        x = self.stem(x)
        for piece, wrapper in zip(self.pieces, self.case.wrappers):
            x = disturb(x) if disturb else x
            call = (lambda y, piece=piece: piece(y, tape)) if isinstance(piece, Drawing) else piece
            result = WRAPPERS[wrapper](call, x) if wrapper and not tape.replaying else call(x)
            x = fitted(result, x.shape).to(x.dtype)
            x = contiguous_both_ways(x) if tape.replaying else x
        scores = self.head(x.flatten(1) / 4)  # Small, so that training is stable.
        return LOSSES[self.case.loss](disturb(scores) if disturb else scores, targets, labels), x, tape.draws


def executor_for(case):
    model = Model(case).to(torch.half if case.half else torch.float)
    for ipu, layer in enumerate([*model.pieces, model.head][len(model.pieces) + 2 - case.stages :], start=1):
        poptorch.BeginBlock(layer, ipu_id=ipu)
    options = poptorch.Options().deviceIterations(case.iterations).replicationFactor(case.replicas)
    options.outputMode(poptorch.OutputMode.All).randomSeed(case.seed).useIpuModel(True).broadcastBuffers(False)
    options.Precision.enableStochasticRounding(case.half and case.seed % 2 == 1)
    if not case.training:
        return poptorch.inferenceModel(model.eval(), options)
    options.Training.gradientAccumulation(case.accumulation)
    reduction = poptorch.ReductionType.Mean if case.mean else poptorch.ReductionType.Sum
    options.Training.accumulationAndReplicationReductionType(reduction)
    return poptorch.trainingModel(model, options, OPTIMIZERS[case.optimizer](poptorch.optim, model.parameters()))


def batch_for(case):
    rows, dtype = case.micro_batches * case.micro_batch, torch.half if case.half else torch.float
    images, targets = torch.randn(rows, 2, *case.shape[1:]), torch.randn(rows, CLASSES)
    return images.to(dtype), targets.to(dtype), torch.randint(CLASSES, (rows,))
