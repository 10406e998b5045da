"""Planning a config with no weights, and with no data beyond the shapes that the config implies."""

from __future__ import annotations

import numpy as np

from ipu_core import backend
from ipu_core.assembly import placement
from ipu_core.assembly import survey as planning
from ipu_core.assembly.assemble import assemble
from ipu_core.assembly.components import build_data, target_kind
from ipu_core.assembly.monitored import check_monitor
from ipu_core.assembly.outline import without_weights
from ipu_core.config import Config, InputError
from ipu_core.config.data_keys import FOLDER, IMAGE_TARGETS, TEXTS
from ipu_core.config.data_sizes import USUAL_SIZES, Sizes
from ipu_core.config.schema import TENSORFLOW, TRANSFORMERS
from ipu_core.data import ImageData, Preprocessing, Split
from ipu_core.data.images.options import image_target_kind
from ipu_core.data.texts.dataset import outline
from ipu_core.interfaces import Data
from ipu_core.planner import Layout, Layouts, split_layers


class DryRun:
    """`plan` takes variations of the first config, and traces again only for those that change the trace."""

    def __init__(self, config: Config, classes: int | None = None) -> None:
        backend.select("cpu", is_strict=config.ipu.strict)
        self.notes: list[str] = [planning.TWIN_NOTE] if config.trainer.target == TENSORFLOW else []
        self.layers = 0
        self._data = self._shapes_of_data(config, classes)
        self.train_samples = _train_samples(config, self._data)
        self._models: dict[object, tuple] = {}
        self._surveys: dict[object, planning.Surveyed] = {}

    def plan(self, config: Config) -> Layout:
        variant = (config.precision, config.ipu.embedding_serialization)
        if variant not in self._models:
            model = without_weights(config, self._data)
            self._models[variant] = assemble(model, self._data, config)
        task, optimizer = self._models[variant]
        self.layers = placement.count_layers(task.model, config.ipu)
        split_layers(config.ipu, self.layers)
        placement.check_recomputation(task.model, config.ipu.recomputation)
        key = (variant, config.ipu.micro_batch)
        if key not in self._surveys:
            try:
                self._surveys[key] = planning.survey(task, optimizer, config, self._data)
            except Exception as error:
                if config.model.target in TRANSFORMERS:
                    raise planning.untraceable(error) from error
                raise InputError(f"The model could not be analysed: {planning.reason(error)}") from error
        check_monitor(task, config, True)
        layout = Layouts(*self._surveys[key], config, self.layers).choose()
        planning.refuse_breaches(layout)
        placement.first_modules(task, layout.layers_per_ipu)
        return layout

    def _shapes_of_data(self, config: Config, classes: int | None) -> Data:
        target, given = config.data.target, config.data.arguments
        if classes is not None and (target != FOLDER or given["classes"]):
            raise InputError("--classes is for data=folder without data.classes. This data says how many it has.")
        if target == TEXTS and given["root"] is None:
            return outline(config, target_kind(config))
        if target not in IMAGE_TARGETS:
            try:
                return build_data(config)
            except OSError as error:
                raise InputError(f"Only {target} knows the shape of its samples, and it failed: {error}") from error
        channels, size, count, _ = _sizes(config)
        kind = image_target_kind(target_kind(config), given.get("label_separator"))
        if target == FOLDER:
            count = classes or len(given["classes"] or ()) or count
            if not classes and not given["classes"] and kind != "number":
                self.notes.append(f"Assumed: {count:,} classes, as the folder is not read. Set them with --classes N.")
            if not given["image_size"]:
                self.notes.append(f"Assumed: images of {size} pixels. Set them with data.image_size.")
        preprocessing = Preprocessing(
            given.get("channels", channels), given["image_size"] or size, given["eval_resize"]
        )
        empty = Split(np.empty(0, object), np.empty(0, np.int64), preprocessing)
        names = [] if kind == "number" else list(map(str, range(count)))
        data = ImageData(empty, empty, names, given["mean"], given["std"], target, target_kind=kind)
        data.fitted.update(target_scale=[0.0, 1.0], class_counts=[1] * count)
        return data


def _sizes(config: Config) -> Sizes:
    return USUAL_SIZES.get(config.data.target) or Sizes(*(config.data.arguments[name] for name in Sizes._fields))


def _train_samples(config: Config, data: Data) -> int | None:
    """None for a folder, which is not read, and for text that is not given."""
    if config.data.target not in IMAGE_TARGETS:
        return len(data.train) or None
    return config.data.arguments["train_samples"] or _sizes(config).train_samples
