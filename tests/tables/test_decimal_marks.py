import pytest
from helpers import Run

import ipu_core

pytest.importorskip("pyarrow")


def test_a_file_that_shows_no_decimal_mark_has_that_of_the_runs_table(tmp_path):
    rows = "".join(f"{km}.000;{km % 7},5;{200 - km}\n" for km in range(10, 110))
    files = {"cars": f"km;age;price\n{rows}", "unclear": "km;age\n80.000;3\n", "plain": "km,age\n80000,3.0\n"}
    for name, content in files.items():
        (tmp_path / f"{name}.csv").write_text(content)
    table = ["data=table", f"data.root={tmp_path / 'cars.csv'}", "data.target=price"]
    run = ipu_core.load(Run(tmp_path / "run", *table, "model=mlp", "task=regression", "epochs=1").folder)
    assert run.predict(tmp_path / "unclear.csv") == run.predict(tmp_path / "plain.csv")
