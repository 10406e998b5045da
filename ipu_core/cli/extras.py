"""The optional packages: which are installed, and what needs each."""

from __future__ import annotations

import importlib.util
from typing import NamedTuple


class Extra(NamedTuple):
    modules: tuple[str, ...]
    needed_for: str

    def missing(self) -> list[str]:
        """It imports none of them, since some take many seconds."""
        return [name for name in self.modules if not _is_installed(name)]


EXTRAS = {
    "hf": Extra(("peft", "tokenizers", "transformers"), "text, Hugging Face models and LoRA"),
    "tables": Extra(("pyarrow",), "data=table, and texts in a table"),
    "tensorflow": Extra(("tensorflow", "tf_keras"), "TensorFlow programs and trainer=tensorflow under emulation"),
    "export": Extra(("onnx", "onnxruntime", "onnxscript"), "exporting to ONNX"),
    "wandb": Extra(("wandb",), "logger=wandb"),
    "tensorboard": Extra(("tensorboard",), "logger=tensorboard"),
    "mlflow": Extra(("alembic", "mlflow", "sqlalchemy"), "logger=mlflow"),
    "submitit": Extra(("hydra_plugins.hydra_submitit_launcher",), "sweeps on Slurm"),
    "optuna": Extra(("hydra_plugins.hydra_optuna_sweeper",), "hydra/sweeper=optuna"),
}


def _is_installed(module: str) -> bool:
    try:
        found = importlib.util.find_spec(module)
    except ModuleNotFoundError:  # Its parent is missing.
        return False
    return bool(found and found.origin)  # A folder of logs with the same name has no origin.
