"""The LSTMs and GRUs that torch has too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .table import op, require


def _layer(
    function: Any,
    gates: Sequence[int],
    x: Tensor,
    weights: Sequence[Tensor | None],
    lengths: Tensor | None,
    states: Sequence[Tensor | None],
    direction: str,
) -> tuple[Tensor, ...]:
    """`gates` gives the place in ONNX's weights of each of torch's."""
    require(direction != "reverse" and x.numel() and (lengths is None or (lengths == len(x)).all()))
    w, r, bias = weights
    assert w is not None and r is not None
    ways, size = len(r), r.shape[-1]
    parts = (w, r) if bias is None else (w, r, *bias.chunk(2, 1))
    parameters = [
        part[way].unflatten(0, (-1, size))[list(gates)].flatten(0, 1)
        for way in range(ways)
        for part in parts
    ]
    first = [x.new_zeros(ways, x.shape[1], size) if one is None else one for one in states]
    state = first if len(first) > 1 else first[0]
    y, *last = function(x, state, parameters, bias is not None, 1, 0.0, False, ways == 2, False)
    return y.unflatten(2, (ways, size)).transpose(1, 2), *last


@op("LSTM", "lstm.input")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> Any:
    require(peepholes is None and not input_forget and not layout)
    return _layer(torch.lstm, (0, 2, 3, 1), x, (w, r, bias), lengths, (hidden, cell), direction)


@op("GRU", "gru.input")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Any:
    require(linear_before_reset and not layout)
    return _layer(torch.gru, (1, 0, 2), x, (w, r, bias), lengths, (hidden,), direction)
