"""A `Predictor` as an ONNX model that needs nothing of ours."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from typing import Any, Iterator

import numpy as np
import torch

import ipu_core
from ipu_core.config import InputError

from .saved_model import Predictor

INPUT, OUTPUT = "images", "probabilities"

_HAS_NEW_EXPORTER = torch.__version__ >= "2.9"  # torch compares its version as one, and not as text.
_OPSET = 18 if _HAS_NEW_EXPORTER else 17  # The oldest that each exporter writes these models in.
_MOST_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the graph.
_EXAMPLE_BATCH, _CHECKED_BATCHES = 2, (1, 3)

_log = logging.getLogger(__name__)


def check_installed() -> None:
    needed = ("onnx", "onnxscript") if _HAS_NEW_EXPORTER else ("onnx",)
    missing = [name for name in needed if importlib.util.find_spec(name) is None]
    if missing:
        raise InputError(f"Exporting needs {' and '.join(missing)}: pip install 'ipu-core[export]'.")


def to_onnx(predictor: Predictor) -> bytes:
    import onnx

    size = sum(value.numel() * value.element_size() for value in predictor.state_dict().values())
    if size > _MOST_BYTES:
        raise InputError(f"The weights take {size / 2**30:.1f} GiB in float32, but an ONNX file holds less than 2.")
    example = (torch.from_numpy(predictor.noise(_EXAMPLE_BATCH)),)
    try:
        with _quiet():
            model = _captured(predictor, example) if _HAS_NEW_EXPORTER else _traced(predictor, example)
    except Exception as error:  # The exporters raise many kinds, on a model that they cannot follow.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export this model with a free batch size: {cause}") from error
    for value in (*model.graph.input, *model.graph.output):
        _name_batch(model.graph, value.type.tensor_type.shape.dim[0])
    for node in model.graph.node:  # The exporter's notes hold paths of this machine.
        for field in {"doc_string", "metadata_props"} & set(node.DESCRIPTOR.fields_by_name):
            node.ClearField(field)
    onnx.helper.set_model_props(model, _metadata(predictor))
    content = model.SerializeToString()
    onnx.checker.check_model(content)
    return content


def check_with_onnxruntime(content: bytes, predictor: Predictor) -> float | None:
    """The largest difference in a probability, at batch sizes other than the exported one. None if it is absent."""
    if importlib.util.find_spec("onnxruntime") is None:
        _log.warning("Warning: the export is unchecked, since onnxruntime is not installed.")
        return None
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    batches = [predictor.noise(count) for count in _CHECKED_BATCHES]
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        theirs = np.concatenate([session.run([OUTPUT], {INPUT: images})[0] for images in batches])
    except Exception as error:
        raise InputError(
            f"onnxruntime cannot run the export, so it was not written. Try x.shape[0] for any len(x). {error}"
        ) from error
    ours = np.concatenate([predictor.probabilities(images) for images in batches])
    # Relative, so that the small probabilities count too: on noise, a model may be sure of one class.
    if theirs.shape != ours.shape or not np.allclose(theirs, ours, rtol=1e-2, atol=1e-12):
        raise InputError(
            "onnxruntime and the model give different probabilities, so the export was not written. "
            "Does the model draw random numbers, or keep state, in evaluation?"
        )
    return float(np.abs(theirs - ours).max())


def _captured(predictor: Predictor, example: tuple[Any, ...]) -> Any:
    shapes = ({0: torch.export.Dim("batch")},)
    try:
        program = torch.export.export(predictor, example, dynamic_shapes=shapes, strict=False)
    except Exception:  # Only the strict way follows len(x), but it follows less of Python.
        program = torch.export.export(predictor, example, dynamic_shapes=shapes, strict=True)
    exported: Any = torch.onnx.export(
        program, input_names=[INPUT], output_names=[OUTPUT], opset_version=_OPSET, verbose=False
    )
    return exported.model_proto


def _traced(predictor: Predictor, example: tuple[Any, ...]) -> Any:
    import onnx

    file: Any = io.BytesIO()
    axes = {name: {0: "batch"} for name in (INPUT, OUTPUT)}
    arguments: dict[str, Any] = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    arguments.update(input_names=[INPUT], output_names=[OUTPUT], dynamic_axes=axes, opset_version=_OPSET)
    torch.onnx.export(predictor, example, file, **arguments)
    return onnx.load_from_string(file.getvalue())


def _name_batch(graph: Any, batch: Any) -> None:
    symbol = batch.dim_param
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if symbol and dimension.dim_param == symbol:
                dimension.dim_param = "batch"


def _metadata(predictor: Predictor) -> dict[str, str]:
    inputs = predictor.inputs
    (_, height, width), shorter = inputs.preprocessing.shape, inputs.preprocessing.eval_resize
    size = f"{height} x {width}" if height == width else f"{height} rows x {width} columns"
    covering = "" if height == width else " (or more, if the cut would not fit)"
    fitting = (
        f"resize the shorter side to {shorter}{covering} and cut out the central {size}"
        if shorter
        else f"resize the whole picture to {size}"
    )
    colours = {1: "grey", 3: "RGB"}.get(inputs.channels, f"{inputs.channels} channels")
    return {
        "classes": json.dumps(list(inputs.classes)),
        "preprocessing": json.dumps(inputs.preprocessing.to_json()),
        "normalization_in_graph": json.dumps({"mean": inputs.mean, "std": inputs.std}),
        "instructions": (
            f"Turn the picture upright, lay any transparency over the grey level {inputs.preprocessing.background}, "
            f"convert it to {colours}, and {fitting} (bilinear, with antialiasing). Give uint8 of shape "
            "(batch, channel, height, width). The graph normalises it."
        ),
        "ipu_core_version": ipu_core.__version__,
    }


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters report on their own workings, and print the graph of an attempt that fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
