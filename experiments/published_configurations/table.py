"""Plans each row of rows.yaml, and prints the table of docs/planner.md. Run it from this folder."""

import contextlib
import io
import json
from pathlib import Path

import yaml

from ipu_core.cli import main

print("| Configuration | Layers per IPU | Each IPU, % of 897 MiB | Verdict |\n|---|---|---|---|")
for rows in yaml.safe_load(Path("rows.yaml").read_text()).values():
    for name, overrides in rows.items():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(["plan", "--json", *overrides.split()])
        plan = json.loads(output.getvalue())
        layers = ", ".join(str(each["layers"]) for each in plan["ipus"])
        shares = ", ".join(f"{100 * each['total_bytes'] / plan['capacity_bytes']:.0f}" for each in plan["ipus"])
        print(f"| {name} | {layers} | {shares} | `{plan['verdict']}` |", flush=True)
