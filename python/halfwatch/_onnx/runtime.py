"""ONNX Runtime, which is imported only for a model that needs it."""

import functools
from collections.abc import Callable
from typing import Any

import onnx

Evaluate = Callable[[dict[str, Any]], list[Any]]


def _registry() -> Any:
    from onnxruntime.capi import onnxruntime_pybind11_state

    return onnxruntime_pybind11_state


@functools.cache
def _schemas() -> dict[tuple[str, str], Any]:
    schemas = sorted(_registry().get_all_operator_schema(), key=lambda one: one.since_version)
    return {(one.domain, one.name): one for one in schemas}


def schema_of(domain: str, op: str) -> Any:
    return _schemas().get((domain, op))


@functools.cache
def _kernels() -> set[tuple[str, str]]:
    kernels = _registry().get_all_opkernel_def()
    return {(one.domain, one.op_name) for one in kernels if one.provider == "CPUExecutionProvider"}


def has_kernel(domain: str, op: str) -> bool:
    return (domain, op) in _kernels()


def session(model: onnx.ModelProto) -> Evaluate:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # A model may have hundreds of these, and each would keep threads and memory of its own.
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    run = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    ).run
    return lambda feeds: run(None, feeds)
