import numpy as np
import pytest

from ipu_core.tasks.packing import _first_fit
from ipu_core.tasks.token_classification import entities


@pytest.mark.parametrize("seed", range(20))
def test_packing_is_first_fit_decreasing(seed):
    random = np.random.RandomState(seed)
    width = random.randint(2, 40)
    lengths = random.randint(1, random.randint(1, width + 1) + 1, (5, random.randint(1, 20)))
    for texts, rows, starts, segments in zip(lengths, *_first_fit(lengths, width)):
        bins = [[] for _ in texts]
        for text in sorted(range(len(texts)), key=lambda each: -texts[each]):
            row = next(number for number, held in enumerate(bins) if sum(held) + texts[text] <= width)
            assert (rows[text], starts[text], segments[text]) == (row, sum(bins[row]), len(bins[row]) + 1)
            bins[row].append(texts[text])


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-PER I-PER O B-LOC", {("PER", 0, 1), ("LOC", 3, 3)}),
        ("B-PER B-PER I-PER", {("PER", 0, 0), ("PER", 1, 2)}),
        ("O I-PER I-LOC I-LOC", {("PER", 1, 1), ("LOC", 2, 3)}),
        ("B-X E-X S-X B-X I-X L-X I-X", {("X", 0, 1), ("X", 2, 2), ("X", 3, 5), ("X", 6, 6)}),
        ("NOUN NOUN O", {("NOUN", 0, 0), ("NOUN", 1, 1)}),
        ("O O", set()),
    ],
)
def test_entities_are_conlls(tags, expected):
    assert entities(tags.split()) == expected
