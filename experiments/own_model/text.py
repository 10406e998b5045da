"""A character-level language model, with its data and its task. Nothing here imports ipu-core."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

BYTES = 256


class Passages(torch.utils.data.Dataset):
    """Runs of a text file's bytes, each with the same run one byte on. The last tenth is for validation."""

    def __init__(self, split, file, length):
        text = torch.tensor(list(Path(file).read_bytes()))
        boundary = len(text) * 9 // 10
        self.text = text[:boundary] if split == "train" else text[boundary:]
        self.length = length
        self.jitter = length if split == "train" else 1
        self.model_arguments = {"length": length}

    def __len__(self):
        return (len(self.text) - self.jitter) // self.length

    def __getitem__(self, index):
        # The run seeds this draw from the epoch and the index.
        start = index * self.length + int(torch.randint(self.jitter, ()))
        passage = self.text[start : start + self.length + 1]
        return passage[:-1], passage[1:]


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.to_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_attention = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens):
        query, key, value = self.to_attention(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        attended = scores.masked_fill(later, -1e4).softmax(dim=-1) @ value  # An IPU's float16 has no infinity.
        tokens = tokens + self.from_attention(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class Transformer(nn.Module):
    """`layers` and `head` are the names by which a run splits a model over IPUs."""

    def __init__(self, length, layers, width, heads):
        super().__init__()
        self.characters = nn.Embedding(BYTES, width)
        self.positions = nn.Embedding(length, width)
        self.layers = nn.Sequential(*(Layer(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, text):
        tokens = self.characters(text) + self.positions(torch.arange(text.shape[1]))
        return self.head(self.layers(tokens))


def next_character(model, batch):
    """Each value has one element for each passage."""
    text, following = batch
    logits = model(text)
    losses = F.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none").view(text.shape)
    return {"loss": losses.mean(dim=1), "accuracy": (logits.argmax(dim=2) == following).float().mean(dim=1)}
