"""From the plain dict that Hydra composed to the typed schema.

The dict is checked here and not by a structured config, since `+ipu.replcas=2` slips past those.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any, Iterable, Iterator, Mapping

from .errors import InputError, nearest
from .groups import PRESETS, lacks_header, options_with_key
from .rules import REQUIRED, TEXT, Rule
from .schema import TARGETS, Component, Config
from .task_keys import without_unset_defaults

_PACKAGE = "ipu_core."
_SYNONYMS = {"depth": "layers", "learning_rate": "lr", "batch_size": "micro_batch", "steps": "max_steps"}


def parse(values: Mapping[str, Any]) -> Config:
    problems: list[str] = []
    config = _parse_section(Config, values, "", problems)
    if problems:
        raise InputError(*problems)
    return config


def parse_section(schema: Any, name: str, values: Any) -> Any:
    """One section of the schema, by itself."""
    if not isinstance(values, Mapping):
        raise InputError(f"{name} is a group of keys, and cannot be set to {spell(values)}.")
    problems: list[str] = []
    section = _parse_section(schema, values, f"{name}.", problems)
    if problems:
        raise InputError(*problems)
    return section


def unknown_key(name: str, present: Iterable[str] = ()) -> str:
    """The message for a key that the composed config does not have. `present` adds the keys of a user's own files."""
    group, _, leaf = name.partition(".")
    if name in PRESETS:
        return f"Unknown key {name}. {lacks_header(f'your file in conf/{name}/')}"
    owners = [] if group in PRESETS else options_with_key(group, leaf)
    if owners:
        listed = " or ".join(filter(None, [", ".join(owners[:-1]), owners[-1]]))
        return f"{name} is not a key of the chosen {group}. It belongs to {group}={listed}."
    known = list(dict.fromkeys([*_all_keys(), *present]))
    leaf = name.rpartition(".")[2]
    leaf = _SYNONYMS.get(leaf, leaf)
    misplaced = [each for each in known if each.rpartition(".")[2] == leaf]
    misplaced = [each for each in misplaced if each.startswith(f"{group}.")] or misplaced
    suggestion = " or ".join(misplaced) or nearest(name, known)
    if suggestion:
        return f"Unknown key {name}. Did you mean {suggestion}?"
    return f"Unknown key {name}. `--cfg job` prints the keys there are."


def _all_keys() -> Iterator[str]:
    yield "experiment"
    for field in dataclasses.fields(Config):
        yield field.name
        if "section" in field.metadata:
            yield from _section_keys(field.metadata["section"], field.name)
        elif "component" in field.metadata:
            names = {"_target_", *(name for rules in TARGETS[field.name].values() for name in rules)}
            yield from (f"{field.name}.{name}" for name in sorted(names))


def _section_keys(schema: Any, prefix: str) -> Iterator[str]:
    for field in dataclasses.fields(schema):
        yield f"{prefix}.{field.name}"
        if "section" in field.metadata:
            yield from _section_keys(field.metadata["section"], f"{prefix}.{field.name}")


def _parse_section(schema: Any, values: Mapping[str, Any], prefix: str, problems: list[str]) -> Any:
    fields = {field.name: field.metadata for field in dataclasses.fields(schema)}
    given, values = values, {**_meant_by_absence(schema), **values}
    parsed: dict[str, Any] = dict.fromkeys(fields)
    for name in _present(fields, values, prefix, problems):
        value, metadata = values[name], fields[name]
        if "rule" in metadata:
            parsed[name] = value
            if name in given:
                _check(prefix + name, value, metadata["rule"], problems)
        elif not isinstance(value, Mapping):
            problems.append(f"{prefix}{name} is a group of keys, and cannot be set to {spell(value)}.")
        elif "section" in metadata:
            parsed[name] = _parse_section(metadata["section"], value, f"{prefix}{name}.", problems)
        elif "components" in metadata:
            parsed[name] = tuple(_parse_components(name, value, problems))
        else:
            parsed[name] = _parse_component(name, value, problems)
    return schema(**parsed)


def _parse_components(group: str, entries: Mapping[str, Any], problems: list[str]) -> Iterator[Component]:
    """Any number, each under a name of the user's choice. Null switches one off."""
    for name, values in entries.items():
        if isinstance(values, Mapping):
            yield _parse_component(f"{group}.{name}", values, problems)
        elif values is not None:
            problems.append(f"{group}.{name} cannot be {spell(values)}. Write each as {group}.NAME._target_=CLASS.")


def _parse_component(group: str, values: Mapping[str, Any], problems: list[str]) -> Component:
    arguments = dict(values)
    target = arguments.pop("_target_", None)
    if _check(f"{group}._target_", target, TEXT, problems):
        rules = TARGETS.get(group, {}).get(target)
        if rules is not None:
            arguments = {**_absent_values(rules), **arguments}
            for name in _present(rules, arguments, f"{group}.", problems):
                _check(f"{group}.{name}", arguments[name], rules[name], problems)
        elif group in TARGETS and target.startswith(_PACKAGE) and target != f"{_PACKAGE}objects.{group}":
            problems.append(f"{group}._target_={target} is not one of ours: {', '.join(TARGETS[group])}.")
        elif group == "task":
            arguments = without_unset_defaults(arguments)
    return Component(group, target, arguments)


def _absent_values(rules: Mapping[str, Rule]) -> dict[str, Any]:
    return {name: rule.when_absent for name, rule in rules.items() if rule.when_absent is not REQUIRED}


def _meant_by_absence(schema: Any) -> dict[str, Any]:
    """The keys, and whole sections, that a config may leave out."""
    fields = {field.name: field.metadata for field in dataclasses.fields(schema)}
    values = _absent_values({name: metadata["rule"] for name, metadata in fields.items() if "rule" in metadata})
    for name, metadata in fields.items():
        section = metadata.get("section")
        is_optional = section and len(_meant_by_absence(section)) == len(dataclasses.fields(section))
        if is_optional or "components" in metadata:
            values[name] = {}
        if metadata.get("absent_means"):
            values[name] = {"_target_": metadata["absent_means"]}
    return values


def _present(expected: Iterable[str], values: Mapping[str, Any], prefix: str, problems: list[str]) -> list[str]:
    problems += [unknown_key(f"{prefix}{name}") for name in values if name not in expected]
    problems += [f"{prefix}{name} is missing from the config." for name in expected if name not in values]
    return [name for name in expected if name in values]


def _check(name: str, value: Any, rule: Rule, problems: list[str]) -> bool:
    accepted = rule.accepts(value)
    if not accepted and rule.accepts(_unquoted(value)):
        problems.append(
            f"{name}={json.dumps(value, separators=(',', ':'), default=str)} is text, and must be {rule.description}. "
            "Remove the quotes, or if it comes from ${oc.env:...}, wrap that in ${oc.decode:...}."
        )
    elif not accepted:
        problems.append(f"{name}={spell(value)} is not allowed: it must be {rule.description}.")
    return accepted


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unquoted, value))
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
