"""A user's sampler and stream in two processes, against the same run in one."""

from helpers import Run, assert_close
from launching import as_open_mpi_would, command, commands

SOURCE = """
import pathlib
import pytorch_lightning as pl
import torch
from torch.utils import data


def model():
    return torch.nn.Linear(3, 2)


class Noise(data.IterableDataset):
    def __iter__(self):
        for _ in range(21):
            x = torch.randn(3)
            yield x, int(x.sum() > 0)


def streams():
    return Noise(), Noise()


class Weighted(pl.LightningDataModule):
    def prepare_data(self):
        with pathlib.Path("prepared").open("a") as file:
            file.write(f"{torch.rand(())}\\n")

    def setup(self, stage):
        assert pathlib.Path("prepared").exists()
        self.rows = list(Noise())

    def train_dataloader(self):
        return data.DataLoader(self.rows, sampler=data.WeightedRandomSampler(range(21), 48))

    def val_dataloader(self):
        return data.DataLoader(self.rows)
"""


def test_two_processes_see_what_one_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shared_out.py").write_text(SOURCE)
    common = "device=cpu data=own model._target_=shared_out.model ipu.replicas=2 ipu.micro_batch=4 max_steps=10"
    settings = {name: [*common.split(), f"data._target_=shared_out.{name}"] for name in ("streams", "Weighted")}
    work = commands(*(command("train", *each, f"hydra.run.dir={name}") for name, each in settings.items()))
    with as_open_mpi_would(2, *work, cwd=tmp_path) as processes:
        processes.expect(0, 0)
    assert len((tmp_path / "prepared").read_text().splitlines()) == 1
    for name, each in settings.items():
        together, alone = Run.at(tmp_path / name), Run(tmp_path / f"{name}_alone", *each)
        assert together.summary["processes"] == 2
        assert_close(together.weights, alone.weights)
        for column in ("train_loss", "val_loss"):
            assert_close(together.column(column), alone.column(column))
