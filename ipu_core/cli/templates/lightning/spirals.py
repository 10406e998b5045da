"""An ordinary LightningDataModule. Under ipu-core, `ipu.micro_batch` takes the place of its batch size."""

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split


class Spirals(pl.LightningDataModule):
    """conf/data/spirals.yaml gives the arguments."""

    def __init__(self, file: str) -> None:
        super().__init__()
        self.file = file

    def setup(self, stage: str) -> None:
        rows = torch.from_numpy(np.loadtxt(self.file, delimiter=",", skiprows=1, dtype=np.float32))
        points = TensorDataset(rows[:, :2], rows[:, 2].long())
        self.train, self.val = random_split(points, [0.8, 0.2], torch.Generator().manual_seed(0))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, batch_size=32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, batch_size=32)
