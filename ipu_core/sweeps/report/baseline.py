"""`report --baseline`: which row each row is compared with."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from typing import Any, Collection, Mapping, Sequence

from ipu_core.config import InputError, groups
from ipu_core.config.parse import spell
from ipu_core.sweeps.text import printable

from .comparison import Comparison, Group, label, shipped_settings, spelled

_MOST_VALUES_SHOWN = 8


def with_baseline(comparison: Comparison, typed: Sequence[str]) -> Comparison:
    """`typed` has KEY=VALUE for each setting that marks the baseline. A row is compared with the one that has those
    values, and is otherwise like it.
    """
    wanted = _wanted(comparison, typed)
    rows = [dataclasses.replace(group, is_baseline=_has(group, wanted)) for group in comparison.groups]
    baselines = [row for row in rows if row.is_baseline]
    if not baselines:
        raise InputError(printable(f"--baseline {' '.join(typed)} matches no row. {_choices(comparison)}"))
    # The keys within an option, such as precision.loss_scale, need to be equal only if that tells baselines apart.
    within = [name for name in comparison.settings if name in wanted or name.partition(".")[0] in wanted]
    for ignored in (wanted, within):
        alike: dict[str, list[Group]] = {}
        for row in baselines:
            alike.setdefault(_others(row, ignored), []).append(row)
        for row in (row for row in rows if not row.is_baseline and row.baseline is None):
            found = alike.get(_others(row, ignored), [])
            row.baseline = found[0] if len(found) == 1 else None
    if not any(row.baseline for row in rows):
        raise InputError(
            printable(
                f"--baseline {' '.join(typed)} leaves nothing to compare: no other row differs from one of the "
                f"baseline's only in {' and '.join(wanted)}. Add a --baseline for each other setting that may differ. "
                + _choices(comparison)
            )
        )
    shown = {name: value for name, value in baselines[0].settings.items() if name in wanted}
    return comparison._replace(groups=rows, baseline=shown)


def _wanted(comparison: Comparison, typed: Sequence[str]) -> dict[str, Any]:
    wanted: dict[str, Any] = {}
    for each in typed:
        key, equals, value = each.lstrip("+").partition("=")
        if not equals or not key:
            raise InputError(printable(f"--baseline takes KEY=VALUE, such as precision=fp32, and not {each}."))
        if key in wanted:
            raise InputError(printable(f"--baseline has {key} twice."))
        if key in comparison.settings:
            wanted[key] = value
            continue
        # The table may show the keys in which options differ, in place of their names.
        inner = [name for name in comparison.settings if name.startswith(f"{key}.")]
        option = shipped_settings(key).get(value) if inner and groups.options(key) else None
        if option is None:
            raise InputError(printable(f"--baseline {each}: the rows do not differ in {key}. {_choices(comparison)}"))
        wanted.update({name: spell(option.get(name)) for name in inner})
    return wanted


def _has(group: Group, wanted: Mapping[str, str]) -> bool:
    return bool(group.runs[0].values) and all(_is(group.settings.get(key), text) for key, text in wanted.items())


def _is(value: Any, text: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        if spelled(json.loads(text)) == spelled(value):  # 1e-3 is 0.001.
            return True
    return spell(value) == text


def _others(group: Group, ignored: Collection[str]) -> str:
    return spelled({name: value for name, value in group.settings.items() if name not in ignored and value is not None})


def _choices(comparison: Comparison) -> str:
    parts = []
    for name in comparison.settings:
        values = list(dict.fromkeys(spell(each.settings[name]) for each in comparison.groups if name in each.settings))
        more = ",..." if len(values) > _MOST_VALUES_SHOWN else ""
        parts.append(label({name: ",".join(values[:_MOST_VALUES_SHOWN]) + more}))
    return f"The rows have {' '.join(parts)}." if parts else "All the runs are in one row."
