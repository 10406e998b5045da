"""Write the reference of config keys. The schema gives what each accepts, and conf/ its default and its meaning."""

from __future__ import annotations

import dataclasses
import itertools
import re
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import yaml

from ipu_core.config.groups import CONF, PRESETS, options
from ipu_core.config.rules import Rule
from ipu_core.config.schema import TARGETS, Config

_OPENING = """\
# Config keys

This page lists every group, option and key of the config. `group=option` picks an option, and `key=value` sets one key:

```sh
ipu-core train model=vit model.layers=6 ipu=pipeline2 ipu.micro_batch=8 epochs=2
```

The page is generated from the schema that checks a run, and from the files in `conf/`.
[Configuration](configuration.md) explains how the keys work together.
"""
_FORMATS = re.compile(r"(an? \w+ format) \([^)]*\)")  # Each would list all the formats again.
# The page that explains each group.
_PAGES = {
    "model": "[The ViT](vit.md) and [Hugging Face models](hugging-face.md)",
    "data": "[Images](data.md), [Tables](tables.md) and [Text](text.md)",
    "task": "[Tasks and scores](tasks.md)",
    "precision": "[Precision](precision.md)",
    "logger": "[W&B](wandb.md) and [TensorBoard and MLflow](trackers.md)",
}


class Setting(NamedTuple):
    value: str  # As the file spells it.
    comment: str


class ConfigFile(NamedTuple):
    summary: str
    defaults: list[Any]
    settings: dict[str, Setting]  # By dotted key. A group of keys has an entry too, with no value.


def page() -> str:
    top = _read("config")
    chosen = {group: option for each in top.defaults if isinstance(each, dict) for group, option in each.items()}
    groups = [group for group in chosen if options(group) and group not in PRESETS]
    rules = dict(_rules_of(Config))
    top_rules = {name: rule for name, rule in rules.items() if name.split(".")[0] not in groups}
    parts = [_OPENING, "## Top-level keys", _keys_table("", top_rules, top.settings)]
    for group in groups:
        names = sorted(options(group), key=lambda name: name != chosen[group])
        parts += [f"## `{group}`", f"The default is `{group}={chosen[group]}`."]
        parts += [f"See {_PAGES[group]}."] if group in _PAGES else []
        parts += _target_tables(group, names) if group in TARGETS else _section_tables(group, names, rules)
    for group in PRESETS:
        parts += [f"## `{group}`", _options_table(group, options(group))]
    return "\n\n".join(filter(None, parts)) + "\n"


def _section_tables(group: str, names: list[str], rules: dict[str, Rule]) -> Iterator[str]:
    """For a group whose options share their keys. The first option that has a key gives its default."""
    own = {name.partition(".")[2]: rule for name, rule in rules.items() if name.startswith(f"{group}.")}
    settings = _inherited(group, names[0])
    for name in names[1:]:
        for key, each in _read(f"{group}/{name}").settings.items():
            settings.setdefault(key, each._replace(comment=f"With `{group}={name}`. {each.comment}"))
    yield _keys_table(f"{group}.", own, settings)
    yield _options_table(group, names[1:])


def _target_tables(group: str, names: list[str]) -> Iterator[str]:
    """For a group in which each `_target_` has keys of its own."""
    for target, rules in TARGETS[group].items():
        family = [name for name in names if _inherited(group, name)["_target_"].value == target]
        base, *others = sorted(family, key=lambda name: bool(_read(f"{group}/{name}").defaults))
        yield f"### `{group}={base}`"
        yield _escaped(_read(f"{group}/{base}").summary)
        yield _keys_table(f"{group}.", rules, _inherited(group, base)) if rules else "This option has no keys."
        if others:
            yield _options_table(group, others)


def _keys_table(prefix: str, rules: dict[str, Rule], settings: dict[str, Setting]) -> str:
    rows = []
    for key, rule in rules.items():
        value, comment = settings.get(key, Setting("", ""))
        parent = settings.get(key.rpartition(".")[0], Setting("", ""))
        accepts = _FORMATS.sub(r"[\1](number-formats.md)", rule.description)
        rows.append((_code(prefix + key), _code(value), accepts, _escaped(comment or parent.comment)))
        inner = {name: each for name, each in settings.items() if name.startswith(f"{key}.")}
        rows += [(_code(prefix + name), _code(each.value), "", _escaped(each.comment)) for name, each in inner.items()]
    return _table(("Key", "Default", "Accepts", "Meaning"), rows)


def _options_table(group: str, names: Iterable[str]) -> str:
    rows = []
    for name in names:
        file = _read(f"{group}/{name}")
        bases = [
            f"{group}={each}" if isinstance(each, str) else "{}={}".format(*next(iter(each.items()))).split("/", 1)[-1]
            for each in file.defaults
        ]
        sets = [f"{key}={each.value}" for key, each in file.settings.items() if each.value]
        cells = (", ".join(map(_code, each)) for each in (bases, sets))
        rows.append((_code(f"{group}={name}"), *cells, _escaped(file.summary)))
    return _table(("Option", "Starts from", "Sets", "Meaning"), rows)


def _rules_of(schema: Any, prefix: str = "") -> Iterator[tuple[str, Rule]]:
    for field in sorted(dataclasses.fields(schema), key=lambda field: "section" in field.metadata):
        if "rule" in field.metadata:
            yield prefix + field.name, field.metadata["rule"]
        elif "section" in field.metadata:
            yield from _rules_of(field.metadata["section"], f"{prefix}{field.name}.")


def _inherited(group: str, option: str) -> dict[str, Setting]:
    file = _read(f"{group}/{option}")
    return {**{key: each for base in file.defaults for key, each in _inherited(group, base).items()}, **file.settings}


def _read(name: str) -> ConfigFile:
    text = (CONF / f"{name}.yaml").read_text(encoding="utf-8")
    lines = text.splitlines()
    opening = itertools.takewhile(lambda line: line.startswith("#"), lines)
    summary = " ".join(line.lstrip("# ") for line in opening if "@package" not in line)
    defaults = [each for each in yaml.safe_load(text).get("defaults", []) if each != "_self_"]
    return ConfigFile(summary, defaults, dict(_settings(yaml.compose(text), lines)))


def _settings(mapping: yaml.Node, lines: list[str], prefix: str = "") -> Iterator[tuple[str, Setting]]:
    for key, value in mapping.value:
        name, line = prefix + key.value, lines[key.start_mark.line]
        if name == "defaults":
            continue
        inline = value.end_mark.line == key.start_mark.line
        spelt = line[value.start_mark.column : value.end_mark.column] if inline else ""
        yield name, Setting(spelt, line.partition(" # ")[2])
        if isinstance(value, yaml.MappingNode) and not inline:
            yield from _settings(value, lines, f"{name}.")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _code(text: str) -> str:
    return f"`{text}`" if text else ""


def _escaped(comment: str) -> str:
    return comment.replace("*", r"\*").replace("|", r"\|").replace("<", "&lt;")


if __name__ == "__main__":
    print(page(), end="")
