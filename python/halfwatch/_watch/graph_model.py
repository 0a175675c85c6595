"""A module that runs a graph from a file."""

import abc
from contextlib import AbstractContextManager
from typing import Any

import torch

from .. import _C


class GraphModel(torch.nn.Module, abc.ABC):
    """Its dtypes are in its graph, so no change to its weights would convert or repair it."""

    @abc.abstractmethod
    def converted(self, dtype: torch.dtype) -> AbstractContextManager[None]: ...

    @abc.abstractmethod
    def repaired(
        self, calls: list[Any], dtype: torch.dtype, options: _C.RepairOptions, rescale: bool
    ) -> tuple[torch.nn.Module, _C.Plan]: ...


def graphs_in(model: torch.nn.Module | None) -> list[GraphModel]:
    parts = () if model is None else model.modules()
    return [part for part in parts if isinstance(part, GraphModel)]
