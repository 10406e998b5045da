"""Running one module under stock Lightning, and under ipu-core."""

import copy
import warnings

import ordinary
import pytest
import torch
from helpers import Run, assert_close
from ordinary import L

DATA = {"Classifier": "Images", "Regressor": "Table"}
SEEN = []  # `trainer.callback_metrics` at each epoch's end.


class Watch(L.Callback):
    def on_train_start(self, trainer, module):
        self.first = trainer.current_epoch

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch > self.first:
            self.on_train_end(trainer, module)

    def on_train_end(self, trainer, module):
        SEEN.append({name: float(value) for name, value in trainer.callback_metrics.items()})


def stock(kind, data=None, callbacks=(), **settings):
    """Returns the trained module, what was logged in each epoch, and the trainer."""
    SEEN.clear()
    torch.manual_seed(0)
    module = kind()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = L.Trainer(
            accelerator="cpu",
            callbacks=[Watch(), *callbacks],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
            **{"max_epochs": 4, **settings},
        )
        trainer.fit(module, datamodule=data and data())
    return module, copy.deepcopy(SEEN), trainer


def overrides(kind, data=None):
    chosen = [f"data._target_={data.__module__}.{data.__name__}"] if data else []
    return [
        *(f"model._target_={kind.__module__}.{kind.__name__}", *chosen, "+callbacks.watch._target_=stock.Watch"),
        *["trainer=lightning", "optimizer=own", "schedule=own", "epochs=4", "ipu.micro_batch=4", "device=cpu"],
    ]


def ours(folder, kind, data=None, *more):
    SEEN.clear()
    return Run(folder, *overrides(kind, data), *more), copy.deepcopy(SEEN)


def assert_like_stock(folder, kind, data=None, *more, stages=1):
    accumulation = 2 * stages - 1
    module, expected, _ = stock(kind, data, max_epochs=2, accumulate_grad_batches=accumulation)
    layout = [f"ipu.stages={stages}", f"ipu.gradient_accumulation={accumulation}"]
    run, logged = ours(folder, kind, data, "epochs=2", *layout, *more)
    assert run.code == 0
    assert_close(run.weights, dict(module.state_dict()))
    assert logged == [pytest.approx(each, abs=1e-5) for each in expected]


def pair(name):
    return getattr(ordinary, name), getattr(ordinary, DATA[name]) if name in DATA else None
