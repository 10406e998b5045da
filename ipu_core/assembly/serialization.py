"""`ipu.embedding_serialization`: multiplying by the vocabulary in pieces, which needs less scratch memory."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ipu_core import backend
from ipu_core.config import InputError
from ipu_core.models.structure import is_transformers


def serialize_vocabulary(model: nn.Module, pieces: int) -> None:
    if pieces == 1:
        return
    layer = _vocabulary_layer(model)
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        raise InputError(
            f"ipu.embedding_serialization={pieces} splits the nn.Linear that scores a vocabulary, and this "
            f"{type(model).__name__} has none. Use ipu.embedding_serialization=1."
        )
    if pieces > layer.out_features:
        raise InputError(f"ipu.embedding_serialization={pieces} is more than the {layer.out_features} tokens to split.")
    vars(layer)["forward"] = functools.partial(_in_pieces, layer, pieces)


def _vocabulary_layer(model: Any) -> nn.Module | None:
    if is_transformers(model):
        return model.get_output_embeddings()
    tokens = max((each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)), default=None)
    layers = [each for each in model.modules() if isinstance(each, nn.Linear) and each.out_features == tokens]
    return layers[-1] if layers else None


def _in_pieces(layer: nn.Linear, pieces: int, states: Tensor) -> Tensor:
    """PopTorch's pieces must be equal, so the few tokens that are left over get a matmul of their own."""
    poptorch, weight = backend.poptorch(), layer.weight.to(states.dtype)
    even = len(weight) - len(weight) % pieces
    most, *rest = [weight] if even == len(weight) else weight.split(even)
    logits = poptorch.serializedMatMul(states, most.t(), poptorch.MatMulSerializationMode.OutputChannels, pieces)
    if rest:
        logits = torch.cat([logits, states @ rest[0].t()], dim=-1)
    return logits if layer.bias is None else logits + layer.bias.to(states.dtype)
