"""Run the commands of a Markdown page, or the cells of a notebook, in the current folder.

    python docs/tools/commands.py docs/tutorial.md [--small] [--only offline|hub]

Each `sh` and `python` block is run, and a `text` block quotes what the last one of those printed. Any other block, and
any command that this file does not know, is an error, so nothing on a page can go unrun. The commands share this
process, since each would otherwise spend seconds on its imports.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence
from unittest import mock

import ipu_core
import ipu_core.cli

ROOT = Path(__file__).parents[2]
SMALL_STEPS = 2

# The commands that build or test the environment, each with the file of CI that runs it and the words that do so.
RUN_BY_CI = {
    "make setup": ("Makefile", "\ntest: setup\n"),
    "make test": (".ci/run", "\nmake test\n"),
    "source .venv/bin/activate": ("Makefile", "VENV := .venv\n"),
}
_HEADING_OR_BLOCK = re.compile(r"^(#+ [^\n]*)$|^ *(```|~~~)([^\n]*)\n(.*?)^ *\2$", re.MULTILINE | re.DOTALL)
_NUMBER = re.compile(r"[-+]?\d[\d,]*(\.\d+)?(e[-+]?\d+)?\*?")


class PageError(Exception):
    """A page's command failed, or did not print what the page says."""


class Block(NamedTuple):
    language: str
    text: str


def sections(page: Path) -> list[list[Block]]:
    """The blocks under each heading."""
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
        text = "\n".join(f"```python\n{source}\n```" if kind == "code" else source for kind, source in cells)
    found: list[list[Block]] = [[]]
    for heading, _, language, body in _HEADING_OR_BLOCK.findall(text):
        if heading:
            found.append([])
        elif language in ("sh", "python", "text"):
            found[-1].append(Block(language, body))
        else:
            raise PageError(f"{page.name} has a block marked {language!r}. Mark it sh, python or text.")
    return found


def needs_hub(section: list[Block]) -> bool:
    """Such a section is run apart from the others, so it can use only what `_chosen` keeps."""
    return any("model.pretrained=" in block.text for block in section)


def run_page(page: Path, small: bool = False, only: str | None = None) -> list[str]:
    """Returns the quoted lines that were not printed. At a small size, their numbers may differ."""
    variables: dict[str, Any] = {}
    printed, missing = "", []
    with _shrunk() if small else contextlib.nullcontext():
        for language, text in _chosen(page, only):
            if language == "text":
                missing += not_printed(text, printed, any_numbers=small)
            elif language == "python":
                printed = _output_of(exec, text, variables)
            else:
                printed = "".join(_output_of(run_command, words) for words in commands_in(text))
    return missing


def _chosen(page: Path, only: str | None) -> Iterator[Block]:
    """A notebook's first section is always kept, for its imports."""
    for number, section in enumerate(filter(None, sections(page))):
        if not only or needs_hub(section) == (only == "hub") or (page.suffix == ".ipynb" and number == 0):
            yield from section


def commands_in(block: str) -> Iterator[list[str]]:
    for line in block.replace("\\\n", " ").splitlines():
        if re.search(r"[$`|;&<>*?\[(~]", re.sub(r"'[^']*'|\s#.*", "", line)):
            raise PageError(f"A shell would treat this specially. Quote it, or use plain commands: {line}")
        if words := shlex.split(line, comments=True):
            yield words


def run_command(words: list[str]) -> None:
    line = shlex.join(words)
    print(f"$ {line}", flush=True)
    if line in RUN_BY_CI:
        name, evidence = RUN_BY_CI[line]
        if evidence not in (ROOT / name).read_text(encoding="utf-8"):
            raise PageError(f"{name} no longer runs `{line}`.")
    elif words[:2] == ["make", "train"]:
        dry_run = ["make", "--dry-run", "--no-print-directory", "--assume-old=setup", *words[1:]]
        run_command(shlex.split(subprocess.check_output(dry_run, cwd=ROOT, text=True)))
    elif words[0] == "cd":
        os.chdir(words[1])
    elif words[0] == "ipu-core":
        _run_ipu_core(words[1:])
    elif words[:2] in (["python", "train.py"], [".venv/bin/python", "train.py"]):
        _run_ipu_core(["train", *words[2:]])
    else:
        raise PageError(f"Nothing runs `{line}`. Add it to {Path(__file__).name}.")


def not_printed(quote: str, printed: str, any_numbers: bool) -> list[str]:
    """In a quote, `...` stands for anything. The width of a gap does not count."""

    def plain(text: str) -> str:
        return " ".join((_NUMBER.sub("0", text) if any_numbers else text).split())

    lines = [plain(line) for line in printed.splitlines()]
    patterns = {line: ".*".join(re.escape(plain(part)) for part in line.split("...")) for line in quote.splitlines()}
    return [line for line, each in patterns.items() if each and not any(re.fullmatch(each, x) for x in lines)]


def _run_ipu_core(arguments: list[str]) -> None:
    try:
        with _own_modules_forgotten():
            code = ipu_core.cli.main(arguments)
    except SystemExit as stop:
        code = stop.code
    if code:
        raise PageError(f"`ipu-core {shlex.join(arguments)}` exited {code}.")


@contextlib.contextmanager
def _own_modules_forgotten() -> Iterator[None]:
    """Two projects may each have a module of the same name."""
    with mock.patch.object(sys, "path", list(sys.path)):
        yield
    for name, module in list(sys.modules.items()):
        if Path(vars(module).get("__file__") or "/").parent == Path.cwd():
            del sys.modules[name]


@contextlib.contextmanager
def _shrunk() -> Iterator[None]:
    """Every run stops after a few steps, a pretrained model has two layers, and a sweep has two seeds."""
    main, train = ipu_core.cli.main, ipu_core.train

    def small(arguments: Sequence[str]) -> list[str]:
        added = [f"max_steps={SMALL_STEPS}"]
        if "model=hf" in arguments:
            added.append("model.layers=2")
        if "-m" in arguments:
            added.append("hydra/launcher=basic")  # The jobs run in this process.
        return [*(re.sub(r"^(seed=\d+,\d+),.*", r"\1", each) for each in arguments), *added]

    def small_main(arguments: list[str]) -> int:
        return main(small(arguments) if arguments[0] == "train" else arguments)

    def small_train(*overrides: str, **objects: Any) -> ipu_core.Run:
        return train(*small(overrides), **objects)

    with mock.patch.object(ipu_core.cli, "main", small_main), mock.patch.object(ipu_core, "train", small_train):
        yield


def _output_of(function: Callable[..., Any], *arguments: Any) -> str:
    """What a call writes to either stream, with its child processes. It is shown too, once the call has ended."""
    kept = {number: os.dup(number) for number in (1, 2)}
    with tempfile.TemporaryFile("w+", encoding="utf-8") as file:
        try:
            for number in kept:
                os.dup2(file.fileno(), number)
            function(*arguments)
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for number, original in kept.items():
                os.dup2(original, number)
                os.close(original)
            file.seek(0)
            printed = file.read()
            print(printed, end="", flush=True)
    return printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="+", type=lambda name: Path(name).resolve(), help="each gets a new folder")
    parser.add_argument("--small", action="store_true", help=f"stop each run after {SMALL_STEPS} steps")
    parser.add_argument("--only", choices=("offline", "hub"), help="the sections that need no download, or the rest")
    flags, start = parser.parse_args(), Path.cwd()
    for page in flags.pages:
        print(f"==> {page.name}", flush=True)
        (start / page.name).mkdir()
        os.chdir(start / page.name)
        if missing := run_page(page, flags.small, flags.only):
            raise PageError("\n".join([f"{page.name} quotes lines that were not printed:", *missing]))


if __name__ == "__main__":
    main()
