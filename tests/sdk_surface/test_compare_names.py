"""The script that compares the SDK's source with ours, on a small package of the SDK's layout."""

import pytest
from compare_names import main

SOURCE = {
    "__init__": "from .ops import *\nfrom ._impl import isRunningOnIpu, newName\ndef poptorchAtExit(): ...\n",
    "_impl": "def isRunningOnIpu(verbose): ...\ndef newName(): ...\ndef notExported(): ...\n",
    "_options_impl": "class OptionsDict:\n    def inherited(self): ...\n",
    "ops": """
import torch
def nop(tensor): ...
def identity_loss(reduction, x): ...
def _private(): ...
class Block:
    def __init__(self, user_id=None, ipu_id=0): ...
class _TrainingOptions(_options_impl.OptionsDict):
    def gradientAccumulation(self, gradient_accumulation): ...
""",
    "optim": "class SGD:\n    def step(self, closure=None): ...\n    def leap(self): ...\n",
    "profiling": "",
    "testing": "",
}


def test_each_difference_without_a_row_is_printed(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["poptorch", str(tmp_path)])
    for name, text in SOURCE.items():
        (tmp_path / f"{name}.py").write_text(text)
    assert main(["poptorch", str(tmp_path)]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "identity_loss has reduction in another place",
        "Block has another default for ipu_id",
        "options._TrainingOptions.inherited is missing",
        "isRunningOnIpu lacks the parameter verbose",
        "newName is missing",
        "optim.SGD.leap is missing",
        "6 of 11 public names differ and have no row in docs/compatibility.md.",
    ]
