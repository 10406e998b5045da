"""Times a training step in each precision against our own float32, and that against a plain eager loop.

Run it from the repository's root: `python -m benchmarks.training`. The contenders take turns, so that a busy
machine slows them alike. A ratio above 1 means faster.
"""

from __future__ import annotations

import argparse
import copy
from typing import Callable

import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from ipu_core import backend
from ipu_core.config import groups, load_config
from ipu_core.config.steps import Steps
from ipu_core.trainers import PopTorchTrainer
from ipu_core.trainers.components import build

from .kernels import race

WORKLOADS = {
    "cnn, 16": ["model=cnn", "ipu=single_b16"],
    "cnn, 64 x 8": ["model=cnn", "ipu.micro_batch=64", "ipu.gradient_accumulation=8"],
    "resnet, 32": ["model=resnet", "data=synthetic"],
    "vit, 8 x 16": ["model=vit", "ipu=pipeline4"],
}
PRECISIONS = {
    "mixed": ["precision=mixed"],
    "fp16": ["precision=fp16"],
    "fp16_sr": ["precision=fp16_sr"],
    "half partials": ["precision=fp16_sr", "precision.partials=half"],
}


def new_trainer(overrides: list[str]) -> PopTorchTrainer:
    # The weights barely move, so that every round times the same work.
    with initialize_config_dir(str(groups.CONF), version_base="1.3"):
        config = load_config(OmegaConf.to_container(compose("config", [*overrides, "optimizer.lr=1e-6"])))
    data = build(config.data)
    return PopTorchTrainer(config, data, Steps(config, len(data.train)))


def our_step(overrides: list[str]) -> Callable[[], object]:
    trainer = new_trainer(overrides)
    executor = backend.poptorch().trainingModel(trainer.objective, trainer.training_options, trainer.optimizer)
    batch = next(iter(trainer.training_loader(0)))
    return lambda: executor(*batch)


def eager_step(overrides: list[str]) -> Callable[[], object]:
    trainer = new_trainer(overrides)
    model, count = copy.deepcopy(trainer.model), trainer.config.ipu.gradient_accumulation
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    pixels, labels = next(iter(trainer.training_loader(0)))
    images = (pixels / 255 - trainer.data.mean) / trainer.data.std

    def step() -> None:
        optimizer.zero_grad()
        for x, y in zip(images.chunk(count), labels.chunk(count)):
            (torch.nn.functional.cross_entropy(model(x), y) / count).backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    print(f"{'':14}{'fp32 ms':>9}{'fp32 / eager':>14}" + "".join(f"{f'{name} / fp32':>22}" for name in PRECISIONS))
    for name, overrides in WORKLOADS.items():
        steps = [eager_step(overrides), *(our_step([*overrides, *each]) for each in ([], *PRECISIONS.values()))]
        eager, single, *halves = race(steps, arguments.rounds)
        print(f"{name:14}{1e3 * single:9.1f}{eager / single:14.2f}" + "".join(f"{single / t:22.2f}" for t in halves))


if __name__ == "__main__":
    main()
