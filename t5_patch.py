"""Written by halfwatch. `patch(model)` converts the fp32 model to torch.float16."""

import copy
import dataclasses
import functools
import typing

import torch

# By module: whether its own weights stay in fp32, and the dtypes for its inputs and its outputs.
Changes = dict[str, tuple[bool, torch.dtype | None, torch.dtype | None]]

CHANGES: Changes = {
    # the model returns fp16
    "": (False, None, torch.float16),
    # an output reaches 84208.8; on another input, an outlier can arise in any layer
    "encoder.block.0.layer.1.DenseReluDense.wo": (True, torch.float32, None),
    "encoder.block.1.layer.1.DenseReluDense.wo": (True, torch.float32, None),
    "encoder.block.2.layer.1.DenseReluDense.wo": (True, torch.float32, None),
    "encoder.block.3.layer.1.DenseReluDense.wo": (True, torch.float32, None),
    "encoder.block.4.layer.1.DenseReluDense.wo": (True, torch.float32, None),
    "encoder.block.5.layer.1.DenseReluDense.wo": (True, torch.float32, None),
    "encoder.block.6.layer.1.DenseReluDense.wo": (True, torch.float32, None),
    "encoder.block.7.layer.1.DenseReluDense.wo": (True, torch.float32, None),
    "decoder.block.0.layer.2.DenseReluDense.wo": (True, torch.float32, None),
    "decoder.block.1.layer.2.DenseReluDense.wo": (True, torch.float32, None),
    "decoder.block.2.layer.2.DenseReluDense.wo": (True, torch.float32, None),
    "decoder.block.3.layer.2.DenseReluDense.wo": (True, torch.float32, None),
    "decoder.block.4.layer.2.DenseReluDense.wo": (True, torch.float32, None),
    "decoder.block.5.layer.2.DenseReluDense.wo": (True, torch.float32, None),
    "decoder.block.6.layer.2.DenseReluDense.wo": (True, torch.float32, None),
    "decoder.block.7.layer.2.DenseReluDense.wo": (True, torch.float32, None),
    # pow reaches 42000.5, 0.641x the fp16 limit
    "encoder.block.2.layer.1.DenseReluDense.act": (True, torch.float32, torch.float16),
}


def patch(model: torch.nn.Module) -> torch.nn.Module:
    """Changes the model in place, and returns it."""
    convert(model, torch.float16, CHANGES)
    return model


def parts_of(value: typing.Any) -> dict[typing.Any, typing.Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if isinstance(value, dict) else {}


def needs_cast(value: typing.Any, dtype: torch.dtype) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype != dtype and value.dtype in (torch.float32, torch.half, torch.bfloat16)
    return any(needs_cast(part, dtype) for part in parts_of(value).values())


def cast(value: typing.Any, dtype: torch.dtype) -> typing.Any:
    """Of tensors, also in containers. A mask gets the lowest value of its new dtype."""
    if not needs_cast(value, dtype):  # the module may write into it, as into a cache
        return value
    if isinstance(value, torch.Tensor):
        lowest = torch.finfo(value.dtype).min
        masked = (value <= max(lowest, -1e9)) if dtype == torch.half else (value <= lowest)
        return value.to(dtype).masked_fill(masked & (value >= lowest), torch.finfo(dtype).min)
    if isinstance(value, tuple | list):
        parts = [cast(part, dtype) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    changed = {
        k: cast(part, dtype) for k, part in parts_of(value).items() if needs_cast(part, dtype)
    }
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **changed)
    value = copy.copy(value)
    value.update(changed)
    return value


def cast_inputs(dtype: torch.dtype, _: object, args: object, kwargs: object) -> typing.Any:
    return cast((args, kwargs), dtype)


def cast_outputs(dtype: torch.dtype, _: object, args: object, outputs: object) -> typing.Any:
    return cast(outputs, dtype)


def convert(model: torch.nn.Module, dtype: torch.dtype, changes: Changes) -> None:
    modules = {name: model.get_submodule(name) for name in changes}
    weights = [*model.parameters(), *model.buffers()]
    if any(weight.dtype == dtype for weight in model.parameters()):
        raise ValueError(f"the model has weights in {dtype} already; load it in fp32")
    kept: set[torch.Tensor] = set()
    for name, (wide, inputs, outputs) in changes.items():
        module = modules[name]
        if wide:
            kept.update(module.parameters(recurse=False), module.buffers(recurse=False))
        if inputs:
            hook = functools.partial(cast_inputs, inputs)
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
        if outputs:
            module.register_forward_hook(functools.partial(cast_outputs, outputs))
    for weight in weights:
        if weight.dtype == torch.float32 and weight not in kept:
            weight.grad, weight.data = None, cast(weight.data, dtype)
