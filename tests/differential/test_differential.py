"""Random models against eager PyTorch: every piece once, and a few seeds. `make differential` runs many more."""

import dataclasses
import itertools

import pytest
import torch
from against_eager import compare
from helpers import row_programs_everywhere
from model_draws import MULTIPLIERS, SAMPLERS, SOURCES
from model_layers import LAYERS, LOSSES
from random_models import WRAPPERS, Case, random_case

from ipu_core.portable.poptorch._compiler import fusable, fusion
from ipu_core.portable.poptorch._runtime import program

pytestmark = pytest.mark.lax  # This covers all that the emulation accepts.

OLD_TORCH = torch.__version__ < "2.1"
# These change a buffer, depend on strides, or have an operation that vmap refuses.
UNFUSED_LAYERS = [
    *("as strided", "channels last", "assignment", "in place through a view", "residual block", "batch norm"),
    *("batch norm 1d", "cumulative batch norm", "batch norm used twice", "instance norm with statistics"),
    *("moving average", "counter", "change through .data", "spectral norm", "parametrized spectral norm", "our cnn"),
    *(["padding modes"] if OLD_TORCH else []),
]
FUSED_DRAWS = [
    *("dropout", "dropout in place", "channel dropout", "alpha dropout", "attention dropout", "Uniform"),
    *("rand", "randn", "rand_like", "randn_like", "shuffle by argsort"),
    *("bernoulli", "bernoulli(number)", "bernoulli_(number)", "bernoulli of a literal"),
]


def packed(pieces, size):
    groups = [pieces[start : start + size] for start in range(0, len(pieces), size)]
    return [Case(seed, group, [None] * len(group), calls=2) for seed, group in enumerate(groups)]


def fused_cases():
    layers = packed([name for name in LAYERS if name not in UNFUSED_LAYERS], 6)
    losses = [name for name in LOSSES if name != "ctc"]
    assert len(layers) >= len(losses)
    return [
        *(dataclasses.replace(case, loss=loss) for case, loss in zip(layers, itertools.cycle(losses))),
        *packed(list(itertools.product(FUSED_DRAWS, SOURCES)), 9),
        Case(0, ["our cnn", "our resnet", "our vit"], [None] * 3, accumulation=1, iterations=2, training=False),
    ]


def unfused_cases():
    draws = [(name, SOURCES[1]) for name in (*MULTIPLIERS, *SAMPLERS) if name not in FUSED_DRAWS]
    wrapped = [piece for _ in WRAPPERS for piece in ("batch norm", ("dropout", "a weight"))]
    return [
        *packed(UNFUSED_LAYERS, 6),
        *packed(draws, 8),
        Case(0, wrapped, [name for name in WRAPPERS for _ in range(2)], loss="ctc"),
    ]


def test_fusion_is_allowed_only_for_overloads_that_match_eager_when_fused():
    covered = set()
    for case in fused_cases():
        outcome = compare(case)
        assert (outcome.verdict, outcome.reason, bool(outcome.fused)) == ("matched", "", True), case
        covered |= outcome.fused
    untested = fusable.FUSABLE - covered - (fusable.ONLY_IN_NEW_TORCH if OLD_TORCH else set())
    assert not untested


@pytest.mark.parametrize("case", unfused_cases())
def test_the_pieces_that_run_one_micro_batch_at_a_time(case):
    assert compare(case) == ("matched", "", set())


@pytest.mark.parametrize("seed", range(10))
def test_a_random_model_in_a_random_layout(seed):
    assert compare(random_case(seed))[:2] == ("matched", "")


@pytest.mark.parametrize("case", [*fused_cases(), *unfused_cases()])
def test_every_piece_with_row_programs(case):
    with row_programs_everywhere():
        assert compare(case) == ("matched", "", set())


def test_the_comparison_notices_a_draw_that_fused_micro_batches_share(monkeypatch):
    monkeypatch.setattr(fusion, "FUSABLE", fusable.FUSABLE | {"aten.bernoulli.Tensor"})
    outcome = compare(Case(0, [("bernoulli_(tensor)", "a constant")], [None]))
    assert outcome[:2] == ("differing", "bernoulli_(tensor) repeats a draw")


def test_the_comparison_notices_gradients_that_are_slightly_wrong(monkeypatch):
    accumulate = program.Updater.accumulate

    def too_large(self, gradients, positions):
        accumulate(self, [each * 1.005 for each in gradients], positions)

    monkeypatch.setattr(program.Updater, "accumulate", too_large)
    assert compare(Case(0, ["linear"], [None])).verdict == "differing"
