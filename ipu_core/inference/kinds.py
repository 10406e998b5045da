"""Which `Inputs` a saved run has."""

from __future__ import annotations

from ipu_core.config import Config
from ipu_core.config.data_keys import IMAGE_TARGETS, TABLE, TEXT_MINI, TEXTS
from ipu_core.data.texts import encoding
from ipu_core.runs.saved import SavedRun

from .images import ImageInputs
from .inputs import Inputs
from .tables import TableInputs
from .texts import TextInputs

_BY_TARGET: dict[str, type[Inputs]] = {
    **dict.fromkeys(IMAGE_TARGETS, ImageInputs),
    TABLE: TableInputs,
    **dict.fromkeys((TEXTS, TEXT_MINI), TextInputs),
}


def inputs_of(run: SavedRun, config: Config) -> Inputs:
    """`config` is the run's own. A user's target may have given images or texts, which its folder then shows."""
    if (run.path / encoding.FILE).is_file():
        return TextInputs(run, config)
    otherwise = Inputs if run.summary.get("preprocessing") is None else ImageInputs
    return _BY_TARGET.get(config.data.target, otherwise)(run, config)
