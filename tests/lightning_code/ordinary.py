"""Modules as people write them for stock Lightning. Nothing here knows of ipu-core."""

import functools
import importlib
import os

import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.functional import accuracy

L = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "pytorch_lightning"))


def images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=generator)
    return TensorDataset(torch.randn(count, 1, 6, 6, generator=generator) + labels[:, None, None, None] / 3, labels)


class Images(L.LightningDataModule):
    def __init__(self, batch_size=4):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.num_classes = 4

    def setup(self, stage=None):
        if self.trainer is not None:
            self.batch_size = self.hparams.batch_size // self.trainer.world_size
        self.train, self.val, self.test = images(48, 0), images(23, 1), images(10, 2)

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=self.batch_size)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=self.batch_size)


class Classifier(L.LightningModule):
    """In the style of lightning-hydra-template."""

    def __init__(
        self,
        optimizer=functools.partial(torch.optim.Adam, lr=0.05),  # noqa: B008
        scheduler=functools.partial(torch.optim.lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0),  # noqa: B008
        dropout=0.0,
    ):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.layers = nn.Sequential(
            nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 8), nn.Dropout(dropout), nn.Tanh()
        )
        self.head = nn.Linear(8, 4)
        self.criterion = nn.CrossEntropyLoss()
        self.train_acc, self.val_acc, self.test_acc = (
            torchmetrics.Accuracy(task="multiclass", num_classes=4) for _ in range(3)
        )
        self.train_loss, self.val_loss = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
        self.val_acc_best = torchmetrics.MaxMetric()
        macro = {"task": "multiclass", "num_classes": 4, "average": "macro"}
        scores = {"f1": torchmetrics.F1Score(**macro), "recall": torchmetrics.Recall(**macro)}
        self.train_scores = torchmetrics.MetricCollection(scores, prefix="train/")
        self.val_scores = self.train_scores.clone(prefix="val/")

    def forward(self, x):
        return self.head(self.layers(x))

    def on_train_start(self):
        self.val_acc_best.reset()

    def model_step(self, batch):
        x, y = batch
        logits = self.forward(x)
        return self.criterion(logits, y), torch.argmax(logits, dim=1), y

    def training_step(self, batch, batch_idx):
        loss, preds, targets = self.model_step(batch)
        self.train_loss(loss)
        self.train_acc(preds, targets)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("train/acc", self.train_acc, on_step=True, on_epoch=True)
        self.log_dict(self.train_scores(preds, targets), on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss, preds, targets = self.model_step(batch)
        self.val_loss(loss)
        self.val_acc(preds, targets)
        self.val_scores.update(preds, targets)
        self.log("val/loss", self.val_loss, on_step=False, on_epoch=True)
        self.log("val/acc", self.val_acc)
        self.log("val/batch_acc", accuracy(preds, targets, task="multiclass", num_classes=4, average="macro"))
        self.log_dict(self.val_scores)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True)

    def test_step(self, batch, batch_idx):
        loss, preds, targets = self.model_step(batch)
        self.test_acc(preds, targets)
        self.log_dict({"test/loss": loss, "test/acc": self.test_acc})

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = self.hparams.scheduler(optimizer=optimizer)
        settings = {"scheduler": scheduler, "monitor": "val/loss", "interval": "epoch", "frequency": 1}
        return {"optimizer": optimizer, "lr_scheduler": settings}


class Autoencoder(L.LightningModule):
    """In the style of Lightning's tutorials, with loaders of its own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 3), nn.Linear(3, 8), nn.ReLU())
        self.head = nn.Linear(8, 36)

    def _error(self, batch):
        x, _ = batch
        x = x.view(x.size(0), -1)
        return F.mse_loss(self.head(self.layers(x)), x)

    def training_step(self, batch, batch_idx):
        loss = self._error(batch)
        self.log("train_loss", loss, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        return loss

    def validation_step(self, batch, batch_idx):
        loss = self._error(batch)
        self.log("val_loss", loss.item())
        self.log("val_rmse", loss.sqrt())
        self.log("val_unweighted", loss, batch_size=1)
        self.log("val_seen", float(len(batch[0])), reduce_fx="sum")
        self.log("val_last", batch_idx * 1.0, reduce_fx=torch.max)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def setup(self, stage):
        self.train_set, self.val_set = random_split(images(71, 0), [48, 23], torch.Generator().manual_seed(1))

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=4)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=4)


class Table(L.LightningDataModule):
    features = 5

    def setup(self, stage):
        x = torch.randn(69, self.features, generator=torch.Generator().manual_seed(0))
        rows = [{"x": each.tolist(), "y": float(each[0] - each[1] * each[2])} for each in x]
        self.train_rows, self.val_rows = rows[:48], rows[48:]

    def collate(self, rows):
        return {name: torch.tensor([row[name] for row in rows]) for name in ("x", "y")}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "x": batch["x"] * 2}

    def train_dataloader(self):
        return DataLoader(self.train_rows, batch_size=4, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.val_rows, batch_size=4, collate_fn=self.collate)


class Regressor(L.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.rmse, self.r2 = torchmetrics.MeanSquaredError(squared=False), torchmetrics.R2Score()
        self.outputs, self.losses, self.seen = [], [], 0

    def setup(self, stage):
        if stage == "fit":
            width = self.hparams.width
            first = nn.Linear(self.trainer.datamodule.features, width)
            self.layers, self.head = nn.Sequential(first, nn.Tanh(), nn.Linear(width, width)), nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.layers(x)).squeeze(1)

    def training_step(self, batch, batch_idx):
        loss = F.smooth_l1_loss(self(batch["x"]), batch["y"])
        self.losses.append(loss.item())
        self.seen += len(batch["y"])
        return {"loss": loss}

    def on_train_epoch_end(self):
        self.log("train_median", torch.tensor(self.losses).median())
        self.log("seen", float(self.seen))
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        guess = self(batch["x"])
        self.rmse.update(guess, batch["y"])
        self.r2.update(guess, batch["y"])
        self.log("val_rmse", self.rmse)
        self.outputs.append({"errors": (guess - batch["y"]).detach().cpu()})

    def on_validation_epoch_end(self):
        self.log("val_median", torch.cat([each["errors"] for each in self.outputs]).abs().median())
        self.log("val_r2", self.r2.compute())
        self.r2.reset()
        self.outputs = []

    def configure_optimizers(self):
        groups = [
            {"params": self.layers.parameters(), "lr": 0.01},
            {"params": self.head.parameters(), "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=0.03, weight_decay=0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], gamma=0.5)]


class Plain(L.LightningModule):
    """For tests to extend."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(8, 4)  # Not in the order of use.
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True))

    def forward(self, x):
        return self.last(self.net(x))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.score(self(batch[0]), batch[1])

    def score(self, logits, labels):
        self.log("val_loss", F.cross_entropy(logits, labels))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)
