"""What would make a config fit. Every suggestion has been planned in full."""

from __future__ import annotations

from typing import Callable, Iterator, NamedTuple, Optional, Sequence

from ipu_core.config import Config
from ipu_core.config.schema import TENSORFLOW
from ipu_core.formats import format_for
from ipu_core.pipeline import least_accumulation

from .layouts import Layout

# Plans the config with more overrides. None where they are refused.
Attempt = Callable[[Sequence[str]], Optional[Layout]]
_SEVERAL = "several changes"
_STAGE_COUNTS = (2, 4, 8, 16, 32, 64)  # IPUs are reserved in powers of two.
_LOW_PROPORTION = 0.15
_PIECES = 4  # Of the vocabulary, as in Graphcore's GPT-2.


class Remedy(NamedTuple):
    what: str
    overrides: list[str]
    layout: Layout


def remedies(config: Config, layers: int, attempt: Attempt) -> list[Remedy]:
    """Each single change that is enough. If none is, they are piled up until they are, and then thinned out."""

    def fitting(what: str, overrides: list[str]) -> Remedy | None:
        layout = attempt(overrides)
        fits = layout and layout.estimate and layout.estimate.verdict != "too_large"
        return Remedy(what, overrides, layout) if layout and fits else None

    def largest_micro_batch(what: str, others: list[str]) -> Remedy | None:
        best, low, high = None, 0, config.ipu.micro_batch
        while high - low > 1:
            middle = (low + high) // 2
            found = fitting(what, [*others, f"ipu.micro_batch={middle}"])
            best, low, high = (found, middle, high) if found else (best, low, middle)
        return best

    def first_of(what: str, candidates: Sequence[list[str]]) -> Remedy | None:
        return next(filter(None, (fitting(what, each) for each in candidates)), None)

    settings, deeper = dict(_settings(config)), list(_more_stages(config, layers))
    single = [
        largest_micro_batch("the largest micro batch", []),
        first_of("more stages", deeper),
        *(fitting(what, [override]) for what, override in settings.items()),
    ]
    if any(single):
        return [each for each in single if each]
    piled: list[str] = []
    found = None
    for override in settings.values():
        if not found and attempt([*piled, override]):
            piled.append(override)
            found = fitting(_SEVERAL, list(piled))
    deeper = [[*piled, *each] for each in deeper]
    found = found or first_of(_SEVERAL, deeper)
    if not found:
        found = largest_micro_batch(_SEVERAL, next((each for each in reversed(deeper) if attempt(each)), piled))
    for override in reversed(piled):
        found = found and (fitting(_SEVERAL, [each for each in found.overrides if each != override]) or found)
    return [found] if found else []


def _settings(config: Config) -> Iterator[tuple[str, str]]:
    """Those that change no result come first."""
    ipu, shares = config.ipu, config.ipu.memory_proportion
    if ipu.layers_per_ipu != "auto":
        yield "another split", "ipu.layers_per_ipu=auto"
    if ipu.recomputation == "stages":
        yield "more checkpoints", "ipu.recomputation=layers"
    if ipu.replicas > 1 and not ipu.optimizer_sharding:
        yield "sharded state", "ipu.optimizer_sharding=true"
    if ipu.optimizer_state == "on_chip":
        yield "off-chip state", "ipu.optimizer_state=off_chip"
    if shares is None or (max(shares) if isinstance(shares, list) else shares) > _LOW_PROPORTION:
        yield "less scratch, and slower", f"ipu.memory_proportion={_LOW_PROPORTION}"
    if ipu.embedding_serialization < _PIECES:
        yield "the vocabulary in pieces", f"ipu.embedding_serialization={_PIECES}"
    if format_for(config.precision, "weights").bits > 16:
        yield "half precision", "precision=fp16_sr"
    if format_for(config.precision, "accumulators").bits > 16:
        yield "half accumulators", "precision.accumulators=float16"


def _more_stages(config: Config, layers: int) -> Iterator[list[str]]:
    ipu = config.ipu
    others = [] if ipu.layers_per_ipu == "auto" else ["ipu.layers_per_ipu=auto"]
    if isinstance(ipu.memory_proportion, list):
        others.append(f"ipu.memory_proportion={min(ipu.memory_proportion)}")
    for stages in sorted({min(each, layers + 2) for each in _STAGE_COUNTS}):
        multiple = stages if config.trainer.target == TENSORFLOW else 1
        # A head that shares a weight with the stem adds a stage, so try both counts.
        counts = {max(ipu.gradient_accumulation, least_accumulation(each)) for each in (stages, stages + 1)}
        for count in sorted({each + -each % multiple for each in counts}) if stages > ipu.stages else ():
            raised = [f"ipu.gradient_accumulation={count}"] if count != ipu.gradient_accumulation else []
            yield [f"ipu.stages={stages}", *raised, *others]
