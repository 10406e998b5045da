"""Continuing a text with a saved run's language model."""

from __future__ import annotations

from ipu_core import backend
from ipu_core.assembly.network import build_network
from ipu_core.config import InputError
from ipu_core.data.texts.dataset import TextData
from ipu_core.data.texts.encoding import Encoding
from ipu_core.inference.generate import Sampling, continued

from .predict import using_weights
from .reopen import Reopened


def generate(opened: Reopened, checkpoint: str | None, prompt: str, sampling: Sampling) -> str:
    """The prompt, and what the model adds to it."""
    config, encoding = opened.config, Encoding.saved_in(opened.run.path)
    if encoding is None or encoding.kind != "next_token":
        raise InputError(f"generate needs a run of task=language_model on our text data, unlike {opened.run.path}.")
    if not prompt:
        raise InputError("The prompt is empty. Give the model something to continue.")
    with using_weights(opened, checkpoint) as (weights, _):
        backend.select("cpu")
        data = TextData.without_samples(encoding, str(opened.run.path))
        model = build_network(config.model, config.seed, data, weights, config=config).model.float().eval()
        return continued(model, encoding, prompt, sampling)
