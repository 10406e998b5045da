"""The part of `debug=smoke` that depends on the rest of the config. conf/debug/smoke.yaml has the fixed part."""

from __future__ import annotations

import copy
import os
from typing import Any, Mapping

from ipu_core.formats import FLOAT32, find_format
from ipu_core.pipeline import least_accumulation

from .data_keys import IMAGE_TARGETS, SYNTHETIC, TEXTS
from .data_sizes import USUAL_SIZES
from .errors import InputError
from .groups import shipped_option
from .schema import TARGETS, TENSORFLOW, TRANSFORMERS, VIT

_SMALLEST = "smallest"
_STEPS = 3
_VAL_SAMPLES = 4
_TEXT_VAL_SHARE = 0.01


def shrunk_if_smoke(values: Mapping[str, Any]) -> dict[str, Any]:
    """An ordinary config, which a run's config.yaml can hold."""
    if values.get("smoke") is not True:
        return dict(values)
    shrunk = {name: copy.deepcopy(value) for name, value in values.items() if name != "smoke"}
    for group in ("model", "data", "ipu", "precision", "trainer"):
        if not isinstance(shrunk.get(group), dict):
            raise InputError(f"debug=smoke needs {group} to be a group of keys.")
    _shrink_batch(shrunk)
    model = shrunk["model"]
    if model.get("_target_") == VIT and not os.path.exists(os.path.expanduser(str(model.get("pretrained")))):
        model["pretrained"] = None  # It would be downloaded.
    if str(shrunk["data"].get("_target_")) in IMAGE_TARGETS:  # What other data looks like, only it can tell.
        shrunk["data"] = _synthetic_like(shrunk)
    elif shrunk["data"].get("_target_") == TEXTS and shrunk["data"].get("root") is None:
        shrunk["data"] = _embedded_text_like(shrunk["data"])
    return shrunk


def _embedded_text_like(data: Mapping[str, Any]) -> dict[str, Any]:
    """A key that text_mini lacks is kept if it was set, to be refused."""
    usual, unset = shipped_option("data", "text_mini"), shipped_option("data", "text")
    chosen = {k: v for k, v in data.items() if k in usual or k not in unset or v != unset[k]}
    return {**chosen, "_target_": usual["_target_"], "val_share": data.get("val_share") or _TEXT_VAL_SHARE}


def _count(value: Any, otherwise: int = 1) -> int:
    """A bad value stays in the config, and is refused there."""
    return value if type(value) is int and value > 0 else otherwise


def _shrink_batch(values: dict[str, Any]) -> None:
    ipu = values["ipu"]
    stages = _count(ipu.get("stages"))
    may_be_tied = stages > 1 and values["model"].get("_target_") in TRANSFORMERS  # A tied head is one more stage.
    accumulation = least_accumulation(stages + may_be_tied)
    if values["trainer"].get("_target_") == TENSORFLOW:
        accumulation += -accumulation % stages
    is_narrow = find_format(values["precision"].get("accumulators")) not in (None, FLOAT32)
    if is_narrow and accumulation * _count(ipu.get("replicas")) == 1:
        accumulation = 2
    # A user's own model may have a batch norm that needs two samples.
    micro_batch = 1 if str(values["model"].get("_target_")) in TARGETS["model"] else 2
    for name, least in (("micro_batch", micro_batch), ("gradient_accumulation", accumulation)):
        ipu[name] = least if ipu.get(name) == _SMALLEST else ipu.get(name)


def _synthetic_like(values: Mapping[str, Any]) -> dict[str, Any]:
    data, usual = values["data"], shipped_option("data", "synthetic")
    target = data["_target_"]
    samples = _count(values.get("max_steps"), _STEPS)
    for name in ("micro_batch", "gradient_accumulation", "replicas", "device_iterations"):
        samples *= _count(values["ipu"].get(name))
    made = dict(usual)
    if target in USUAL_SIZES:
        made.update(channels=USUAL_SIZES[target].channels, image_size=USUAL_SIZES[target].image_size)
    # A key that is not the data set's is kept too, to be refused.
    made.update({k: v for k, v in data.items() if (k in usual and v is not None) or k not in TARGETS["data"][target]})
    if isinstance(made["classes"], list):
        made["classes"] = len(made["classes"])
    for name, count in (("train_samples", samples), ("val_samples", _VAL_SAMPLES)):
        made[name] = count if target != SYNTHETIC or made[name] == usual[name] else made[name]
    return {**made, "_target_": SYNTHETIC}
