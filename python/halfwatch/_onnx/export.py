"""Exports a repaired model to ONNX, and runs the file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from .._repair.profile import Call
from .._repair.rewrite import Runner
from .._torch_private.fx import pytree
from .api import require

# The first in which convolutions, pooling and trigonometry take bf16.
BF16_OPSET = 22


def _named_inputs(program: Any, call: Call) -> dict[str, Any]:
    if isinstance(program, ExportedProgram):
        specs = program.graph_signature.input_specs
        names = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
        return dict(zip(names, pytree.tree_leaves(call), strict=True))
    named = {}
    for parameter, value in zip(program.forward.schema.arguments[1:], call[0], strict=True):
        leaves = pytree.tree_leaves(value)
        for index, leaf in enumerate(leaves):
            if leaf is not None:
                named[parameter.name if len(leaves) == 1 else f"{parameter.name}_{index}"] = leaf
    return named


def export(program: Any, calls: list[Call], dtype: torch.dtype, path: Path, rescaled: bool) -> None:
    """Raises unless the file is valid. Weights past protobuf's 2 GB go into files beside it."""
    onnx = require("onnx")
    opset = BF16_OPSET if dtype == torch.bfloat16 else None
    if isinstance(program, ExportedProgram):
        exported = torch.onnx.export(program, dynamo=True, verbose=False, opset_version=opset)
        assert exported is not None
        if rescaled:
            from .roots import divide_by_roots

            divide_by_roots(exported.model)
        exported.save(path)
    else:
        _export_script(program, calls, path)
        if opset:  # which that exporter does not know
            model = onnx.load(path, load_external_data=False)
            onnx.save(onnx.version_converter.convert_version(model, opset), path)
    onnx.checker.check_model(path, full_check=True)


def _export_script(program: Any, calls: list[Call], path: Path) -> None:
    # TorchScript does not say which sizes may vary, so those do that vary among the inputs.
    samples = [_named_inputs(program, call) for call in calls]
    varying = {
        name: {
            dim: f"{name}_{dim}"
            for dim, sizes in enumerate(zip(*(one[name].shape for one in samples), strict=True))
            if len(set(sizes)) > 1
        }
        for name, value in samples[0].items()
        if isinstance(value, torch.Tensor)
    }
    torch.onnx.export(
        program, calls[0][0], path, dynamo=False, input_names=list(samples[0]), dynamic_axes=varying
    )


def runner(path: Path, program: Any, arguments: Callable[[int], Call]) -> Runner:
    """Under onnx.reference: ONNX Runtime's CPU provider would compute in fp32, and hide a fault."""
    import numpy
    import onnx.reference

    model = onnx.load(path)
    evaluator = onnx.reference.ReferenceEvaluator(model)
    dtypes = {
        given.name: onnx.helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)
        for given in model.graph.input
    }

    def call(number: int) -> list[torch.Tensor]:
        feeds = {}
        for name, value in _named_inputs(program, arguments(number)).items():
            if name in dtypes:  # NumPy has no bf16 of its own
                tensor = torch.as_tensor(value).cpu()
                array = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
                feeds[name] = array.astype(dtypes[name])
        with numpy.errstate(all="ignore"):
            outputs: Any = evaluator.run(None, feeds)
        return [torch.from_numpy(numpy.array(output, numpy.float64)) for output in outputs]

    return call
