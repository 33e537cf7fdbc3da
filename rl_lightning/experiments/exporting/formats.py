"""Writing each kind of file, and running what was written."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl_lightning.core.extras import require
from rl_lightning.experiments.exporting.graph import Standalone

FORMAT_VERSION = 1
Runner = Callable[[dict[str, np.ndarray]], list[np.ndarray]]


def write_onnx(graph: Standalone, path: Path) -> Runner:
    onnx, runtime, _ = (require(name, "export", "ONNX") for name in ("onnx", "onnxruntime", "onnxscript"))
    names = {
        "input_names": [port.name for port in graph.inputs],
        "output_names": [port.name for port in graph.outputs],
    }
    program = _trace(graph)
    with _quiet():
        model = torch.onnx.export(program, dynamo=True, verbose=False, **names).model_proto  # type: ignore[union-attr,arg-type]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    del model.graph.value_info[:]  # It has the batch under another name.
    for part in (model.graph, *model.graph.node):
        del part.metadata_props[:]  # Stack traces, with the paths of this machine.
    onnx.helper.set_model_props(model, {"rl_lightning": _description(graph)})
    path.write_bytes(model.SerializeToString())
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1  # Its pool would pin itself to CPUs that the job may not have.
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def write_program(graph: Standalone, path: Path) -> Runner:
    program = _trace(graph)
    with _quiet():
        with path.open("wb") as file:
            torch.export.save(program, file, extra_files={"rl_lightning": _description(graph)})
        with path.open("rb") as written:
            loaded = torch.export.load(written).module()

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        outputs = loaded(*(torch.tensor(inputs[port.name]) for port in graph.inputs))
        return [each.detach().numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run


WRITERS = {".onnx": write_onnx, ".pt2": write_program}


def _trace(graph: Standalone) -> Any:
    examples = tuple(torch.zeros(3, *port.shape, dtype=getattr(torch, port.dtype)) for port in graph.inputs)
    batch = torch.export.Dim("batch")
    try:
        with _quiet(), torch.no_grad():
            return torch.export.export(
                graph, examples, dynamic_shapes=(({0: batch},) * len(examples),), strict=False
            )
    except Exception as error:
        raise ValueError(
            "torch.export cannot trace this policy for every batch size. In your own networks, write "
            f"x.shape[0] for len(x), and do not branch on a tensor's values or use NumPy. It says:\n{error}"
        ) from error


def _description(graph: Standalone) -> str:
    ports = {side: [port._asdict() for port in getattr(graph, side)] for side in ("inputs", "outputs")}
    return json.dumps({"version": FORMAT_VERSION, **ports})


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters remark on their own internals. What they write is checked instead."""
    former = logging.root.manager.disable
    logging.disable(max(former, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(former)
