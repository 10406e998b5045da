"""Compares the public names and signatures in the SDK's source with ours, and with the tables in the docs.

    python tests/sdk_surface/compare_names.py poptorch PATH/poptorch/python
    python tests/sdk_surface/compare_names.py tensorflow PATH/tensorflow/python/ipu

The source is parsed and never run. Each difference that has no row is printed, and the exit code is then 1.
"""

import argparse
import ast
import importlib
import inspect
import re
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
LACKING = ("Absent", "Not applicable", "Refused")
POPTORCH_MODULES = ("optim", "profiling", "testing")
# `Options.Training` and its like are of private classes.
OPTION_PARTS = ("Distributed", "Jit", "Popart", "Precision", "TensorLocation", "Training")


def rows(page, heading):
    """The names in each row's first cell, written out, with its second cell."""
    section = page.partition(f"# {heading}\n")[2].partition("\n#")[0]
    for cell, second in re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.M):
        owner = ""
        for name in re.findall(r"`([\w.]+)`", cell):
            name = owner + name if name.startswith(".") else name
            owner = name.rpartition(".")[0]
            yield name, second


class Source:
    def __init__(self, folder):
        self.folder = folder

    def definitions(self, module):
        """What a module defines, or imports from its own package, by name."""
        found = {}
        for node in ast.parse((self.folder / f"{module}.py").read_text("utf-8")).body:
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                found[node.name] = node
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                found.update(dict.fromkeys(assigned(node)))
            elif isinstance(node, ast.ImportFrom) and (node.level or (node.module or "").startswith("poptorch.")):
                has_source = node.module and (self.folder / f"{node.module}.py").exists()
                theirs = self.definitions(node.module) if has_source else {}
                for name in (each.name for each in node.names):
                    found.update(theirs if name == "*" else {name: theirs.get(name)})
        return found

    def members(self, node, scope):
        found = {}
        for base in node.bases:
            parent = scope.get(getattr(base, "id", None) or getattr(base, "attr", None))
            if isinstance(parent, ast.ClassDef) and parent is not node:
                found.update(self.members(parent, scope))
        for child in node.body:
            if isinstance(child, ast.FunctionDef):
                found[child.name] = child
            elif isinstance(child, ast.Assign):
                found.update(dict.fromkeys(assigned(child)))
        return found

    def names(self, module, prefix, private=(), bases=None):
        """Dotted public names, each with its function's definition if it has one."""
        scope = self.definitions(module)
        for name, node in scope.items():
            if name.startswith("_") and name not in private:
                continue
            members = self.members(node, {**(bases or {}), **scope}) if isinstance(node, ast.ClassDef) else {}
            if name not in private:
                yield prefix + name, members.get("__init__") if members else node
            owner = "options." * (name in private) + prefix + name
            yield from ((f"{owner}.{key}", each) for key, each in members.items() if not key.startswith("_"))


def assigned(node):
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [each.id for each in targets if isinstance(each, ast.Name)]


def poptorch_names(source):
    private = [f"_{part}Options" for part in OPTION_PARTS]
    yield from source.names("__init__", "", private, source.definitions("_options_impl"))
    for module in POPTORCH_MODULES:
        yield from source.names(module, f"{module}.")


def tensorflow_names(source):
    """Those of each module that `ipu` imports, without the members of classes."""
    for node in ast.parse((source.folder / "__init__.py").read_text("utf-8")).body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tensorflow.python.ipu"):
            for name in (each.name for each in node.names):
                module = "/".join([*node.module.split(".")[3:], name])
                yield name, None
                if (source.folder / f"{module}.py").exists():
                    found = source.names(module, f"{name}.")
                    yield from ((key, each) for key, each in found if each and key.count(".") == 1)


def signature_difference(node, ours):
    """Why a call that suits the SDK's function may not suit ours."""
    if not isinstance(node, ast.FunctionDef) or not callable(ours):
        return None
    parameters = dict(inspect.signature(ours.__init__ if inspect.isclass(ours) else ours).parameters)
    parameters.pop("self", None)
    kinds = {each.kind for each in parameters.values()}
    positional = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    theirs = [each.arg for each in node.args.args if each.arg not in ("self", "cls")]
    defaults = dict(zip(reversed(theirs), reversed(node.args.defaults)))
    defaults.update(zip((each.arg for each in node.args.kwonlyargs), node.args.kw_defaults))
    for place, name in enumerate([*theirs, *(each.arg for each in node.args.kwonlyargs)]):
        if name not in parameters:
            if inspect.Parameter.VAR_KEYWORD not in kinds:
                return f"lacks the parameter {name}"
        elif name in theirs and positional[place : place + 1] != [name]:
            return f"has {name} in another place"
        elif isinstance(defaults.get(name), ast.Constant) and parameters[name].default != defaults[name].value:
            return f"has another default for {name}"
    return None


def look_up(root, name):
    for part in name.split("."):
        root = getattr(root, part)
    return root


def unlisted(names, root, page):
    """Each difference that the page does not account for."""
    lacking = [
        name for heading in ("Names", "Compatibility") for name, status in rows(page, heading) if status in LACKING
    ]
    differing = dict(rows(page, "Signatures"))
    for name, node in names:
        if any(name == each or name.startswith(f"{each}.") for each in lacking):
            continue
        try:
            difference = signature_difference(node, look_up(root, name))
        except AttributeError:
            yield f"{name} is missing"
        else:
            if difference and name not in differing:
                yield f"{name} {difference}"


def main(arguments=None):
    apis = {
        "poptorch": (poptorch_names, "ipu_core.portable.poptorch", "compatibility.md"),
        "tensorflow": (tensorflow_names, "ipu_core.portable.tensorflow.ipu", "tensorflow.md"),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("api", choices=apis)
    parser.add_argument("folder", type=Path, help="the SDK's Python package")
    given = parser.parse_args(arguments)
    read, module, page = apis[given.api]
    try:
        names = dict(read(Source(given.folder)))
    except FileNotFoundError as error:
        parser.error(f"{given.folder} is not the SDK's {given.api} package: it lacks {Path(error.filename).name}")
    problems = list(unlisted(names.items(), importlib.import_module(module), (DOCS / page).read_text("utf-8")))
    print(*problems, f"{len(problems)} of {len(names)} public names differ and have no row in docs/{page}.", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
