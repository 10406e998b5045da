"""`ipu-core plan [overrides]`"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from typing import Any, Sequence

from ipu_core.config import Config, InputError, load_config
from ipu_core.config.compose import composing, importing_from, overridden_keys, resolved_values
from ipu_core.config.schema import HF
from ipu_core.runs import outcome


def plan(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ipu-core plan",
        description="A dry run: its batches and steps, whether IPUs would hold it, and how busy each would be.",
        allow_abbrev=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for train")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--classes", type=int, metavar="N", help="how many a data=folder has (default: 1000)")
    parser.add_argument("--config-dir", "-cd", metavar="FOLDER", help="more config files, as for train")
    given = parser.parse_intermixed_args(arguments)
    if given.classes is not None and not 2 <= given.classes <= 10**7:
        raise InputError(f"--classes {given.classes} must be from 2 to 10,000,000.")
    if given.config_dir and not os.path.isdir(given.config_dir):
        raise InputError(f"--config-dir {given.config_dir} is not a folder.")
    config = _config(given.overrides, given.config_dir)
    # Whatever a user's code prints must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr), importing_from(os.getcwd(), config):
        missed, text = _plan(config, given)
    print(text)
    for each in missed:
        print(f"Requirement not met: {each}.", file=sys.stderr)
    return outcome.REQUIREMENT_MISSED if missed else outcome.FINISHED


def _config(overrides: Sequence[str], config_dir: str | None = None) -> Config:
    return load_config(_values(overrides, config_dir))


def _values(overrides: Sequence[str], config_dir: str | None) -> dict[str, Any]:
    with composing(overrides, config_dir) as composed:
        return resolved_values(composed)


def _plan(config: Config, given: argparse.Namespace) -> tuple[list[str], str]:
    """Returns the requirements that the run would miss, and the text to print."""
    from ipu_core.assembly.network import settle_data, settle_pretrained
    from ipu_core.planner import advice, describe
    from ipu_core.training.dry_run import DryRun
    from ipu_core.training.plan_text import describe_batches

    if config.model.target == HF:  # Its checkpoint may decide the size of the images.
        config = load_config(settle_pretrained(config, _values(given.overrides, given.config_dir))[0])
    elif not config.model.is_ours:
        values = _values(given.overrides, given.config_dir)
        config = load_config(settle_data(config, values, overridden_keys(given.overrides)))
    dry_run = DryRun(config, given.classes)
    layout: Any = dry_run.plan(config)

    def attempt(overrides: Sequence[str]) -> Any:
        with contextlib.suppress(InputError):
            return dry_run.plan(_config([*given.overrides, *overrides], given.config_dir))

    verdict = layout.estimate.verdict
    remedies = advice.remedies(config, dry_run.layers, attempt) if verdict == "too_large" else []
    missed = outcome.missed_fit(config.require, verdict, layout.breaches)
    text, values = describe_batches(config, dry_run.train_samples)
    if given.json:
        return missed, json.dumps({**describe.as_json(layout, dry_run.notes, remedies), **values}, indent=2)
    return missed, f"{text}\n\n{describe.as_text(layout, dry_run.notes, remedies)}"
