"""Times `trainer=tensorflow` against Keras's own `model.fit`, and its float16 against its float32.

Run it from the repository's root: `python -m benchmarks.keras_fit`. Each round is one epoch of 20 steps for each
contender in turn, with its data in memory and without evaluation. A ratio above 1 means faster.
"""

from __future__ import annotations

import argparse
import contextlib
from typing import Any, Callable

import numpy as np
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from ipu_core import backend
from ipu_core.assembly.components import build_data
from ipu_core.config import groups, load_config
from ipu_core.config.steps import Steps

from .kernels import race

STEPS, BATCH = 20, 32
# The weights barely move, so that every round times the same work.
SETTINGS = ["trainer=tensorflow", "optimizer=sgd", "optimizer.lr=1e-6", "data=synthetic", "schedule=constant"]
WORKLOADS = {
    "resnet, 8 layers": ["model=resnet"],
    "resnet, 14 layers": ["model=resnet", "model.layers=14"],
    "cnn": ["model=cnn"],
    "vit": ["model=vit"],
}
PRECISIONS = {"fp16_sr": ["precision=fp16_sr"], "half partials": ["precision=fp16_sr", "precision.partials=half"]}


def new_trainer(overrides: list[str]) -> Any:
    from ipu_core.trainers import TensorFlowTrainer

    with initialize_config_dir(str(groups.CONF), version_base="1.3"):
        composed = compose("config", [*SETTINGS, *overrides, f"data.train_samples={STEPS * BATCH}"])
    config = load_config(OmegaConf.to_container(composed))
    data = build_data(config)
    return TensorFlowTrainer(config, data, Steps(config, len(data.train)))


def our_epoch(overrides: list[str], programs: contextlib.ExitStack) -> Callable[[], object]:
    from ipu_core.trainers.tensorflow_programs import configure_ipus

    trainer = new_trainer(overrides)
    program = programs.enter_context(trainer._program(trainer._loops.training, counting=True))

    def epoch() -> None:
        configure_ipus(trainer.config)  # The contenders share the process's one emulated system.
        for _ in trainer._feed(program, 0, 0):
            trainer._train(program, 0)

    return epoch


def fit_epoch(overrides: list[str]) -> Callable[[], object]:
    import tensorflow as tf

    trainer = new_trainer(overrides)
    data, model = trainer.data, trainer._keras
    images = ((np.moveaxis(data.train.images, 1, -1) / 255 - data.mean) / data.std).astype(np.float32)
    batches = tf.data.Dataset.from_tensor_slices((images, data.train.labels)).batch(BATCH, drop_remainder=True).cache()
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.SGD(1e-6, momentum=0.9), loss, metrics=["accuracy"])
    return lambda: model.fit(batches, shuffle=False, verbose=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    backend.select("cpu", tensorflow=True)
    print(f"{'':18}{'fp32 ms':>9}{'fp32 / fit':>12}" + "".join(f"{f'{name} / fp32':>22}" for name in PRECISIONS))
    for name, overrides in WORKLOADS.items():
        with contextlib.ExitStack() as programs:
            ours = [our_epoch([*overrides, *each], programs) for each in ([], *PRECISIONS.values())]
            fit, single, *halves = race([fit_epoch(overrides), *ours], arguments.rounds)
        ratios = "".join(f"{single / each:22.2f}" for each in halves)
        print(f"{name:18}{1e3 * single / STEPS:9.1f}{fit / single:12.2f}{ratios}", flush=True)


if __name__ == "__main__":
    main()
