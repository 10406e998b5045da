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

from .saved_model import PROBABILITIES, Predictor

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
    example = (predictor.as_tensors(predictor.inputs.noise(_EXAMPLE_BATCH)),)
    try:
        with _quiet():
            model = _captured(predictor, example) if _HAS_NEW_EXPORTER else _traced(predictor, example)
    except Exception as error:  # The exporters raise many kinds, on a model that they cannot follow.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export this model with a variable batch size: {cause}") from error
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
    """The largest difference in a prediction, at batch sizes other than the exported one. None if it is absent."""
    if importlib.util.find_spec("onnxruntime") is None:
        _log.warning("Warning: the export is unchecked, since onnxruntime is not installed.")
        return None
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    batches = [predictor.inputs.noise(count) for count in _CHECKED_BATCHES]
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        theirs = np.concatenate([session.run([predictor.output_name], arrays)[0] for arrays in batches])
    except Exception as error:
        raise InputError(
            f"onnxruntime cannot run the export, so it was not written. Try x.shape[0] for any len(x). {error}"
        ) from error
    ours = np.concatenate([predictor.predictions(arrays) for arrays in batches])
    if predictor.output_name == PROBABILITIES:
        # Relative, so that the small ones count too: on noise, a model may be sure of one class.
        relative, absolute = 1e-2, 1e-12
    else:
        relative, absolute = 1e-4, 1e-3 * float(np.ptp(ours.astype(float))) + 1e-6
    if theirs.shape != ours.shape or not np.allclose(theirs, ours, relative, absolute):
        raise InputError(
            f"onnxruntime and the model give different {predictor.output_name}, so the export was not written. "
            "Does the model draw random numbers, or keep state, in evaluation?"
        )
    return float(np.abs(theirs - ours).max())


def describe(predictor: Predictor) -> list[str]:
    """A line for each input, and one for the output."""
    arrays = predictor.inputs.noise(1)
    parts = [
        *(("Input", *each) for each in arrays.items()),
        ("Output", predictor.output_name, predictor.predictions(arrays)),
    ]
    return [f"{role}: {name}, {x.dtype} ({', '.join(map(str, ['batch', *x.shape[1:]]))})" for role, name, x in parts]


def _captured(predictor: Predictor, example: tuple[Any, ...]) -> Any:
    batch = torch.export.Dim("batch")
    shapes = (tuple({0: batch} for _ in predictor.input_names),)
    try:
        program = torch.export.export(predictor, example, dynamic_shapes=shapes, strict=False)
    except Exception:  # Only the strict way follows len(x), but it follows less of Python.
        program = torch.export.export(predictor, example, dynamic_shapes=shapes, strict=True)
    exported: Any = torch.onnx.export(
        program,
        input_names=predictor.input_names,
        output_names=[predictor.output_name],
        opset_version=_OPSET,
        verbose=False,
    )
    return exported.model_proto


def _traced(predictor: Predictor, example: tuple[Any, ...]) -> Any:
    import onnx

    file: Any = io.BytesIO()
    axes = {name: {0: "batch"} for name in (*predictor.input_names, predictor.output_name)}
    arguments: dict[str, Any] = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    arguments.update(
        input_names=predictor.input_names, output_names=[predictor.output_name], dynamic_axes=axes, opset_version=_OPSET
    )
    torch.onnx.export(predictor, example, file, **arguments)
    return onnx.load_from_string(file.getvalue())


def _name_batch(graph: Any, batch: Any) -> None:
    symbol = batch.dim_param
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if symbol and dimension.dim_param == symbol:
                dimension.dim_param = "batch"


def _metadata(predictor: Predictor) -> dict[str, str]:
    classes, threshold = list(predictor.task.classes), getattr(predictor.task, "threshold", None)
    return {
        **({"classes": json.dumps(classes)} if classes else {}),
        **({"threshold": json.dumps(threshold)} if isinstance(threshold, (int, float)) else {}),
        **predictor.inputs.metadata(),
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
