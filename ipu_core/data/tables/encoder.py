"""The arithmetic of an `Encoding`. Training runs it on the host, and an export holds it in its graph."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .encoding import Encoding


class Encoder(nn.Module):
    """Gives float32 rows: the standardised numbers, the flags of missing ones, and a 0 or 1 for each category."""

    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        numbers, categories = encoding.numbers, encoding.categories
        # In float64, since a column such as a time in seconds varies only in digits that float32 lacks.
        self.means = torch.tensor([each.mean for each in numbers], dtype=torch.float64)
        self.deviations = torch.tensor([each.deviation for each in numbers], dtype=torch.float64)
        self.flagged = torch.tensor([column for column, each in enumerate(numbers) if each.flags_missing]).long()
        self.columns = torch.tensor([column for column, each in enumerate(categories) for _ in each.values]).long()
        self.codes = torch.tensor([code for each in categories for code in range(len(each.values))]).long()

    def forward(self, numbers: Tensor | None = None, categories: Tensor | None = None) -> Tensor:
        """Each is (rows, columns), and may be left out if there are no such columns."""
        parts = []
        if numbers is not None:
            standard = ((numbers - self.means) / self.deviations).float()
            missing = standard.isnan()
            parts.append(standard.masked_fill(missing, 0))
            parts += [missing.float().index_select(1, self.flagged)] if len(self.flagged) else []
        if categories is not None:
            parts.append((categories.index_select(1, self.columns) == self.codes).float())
        return torch.cat(parts, dim=1)
