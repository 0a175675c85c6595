"""Inputs for an exported program at the sizes that it declares, made from the given ones."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from .. import _C
from .._watch.models import tensors_in

# The elements of one tensor, and of all that a call computes, up to which a limit is run.
_LARGEST, _ALL = 2**26, 2**32

Sizes = dict[Any, int]


def _expression(size: Any) -> Any:
    import sympy  # which takes long, and only an exported program needs

    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class MadeUp:
    """The calls at each limit that is not too large to run, and then `_C.STEPS` of growing size."""

    def __init__(
        self, program: ExportedProgram, given: list[list[Any]], dtype: torch.dtype
    ) -> None:
        specs = program.graph_signature.input_specs
        nodes = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
        self._inputs = [node for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
        self._graph, self._dtype = program.graph, dtype
        self._source = max(given, key=lambda call: sum(x.numel() for x in tensors_in(call)))
        self._places: dict[Any, tuple[str, Any]] = {}  # where a symbol shows, and as what
        self._own: Sizes = {}
        self._read_sizes()
        ranges = {symbol: program.range_constraints[symbol] for symbol in self._own}
        lowest = {symbol: max(int(span.lower), 1) for symbol, span in ranges.items()}
        highest = {s: int(span.upper) for s, span in ranges.items() if span.upper.is_Integer}

        wanted = [highest, *({symbol: size} for symbol, size in highest.items())]
        run = [lowest, *filter(self._is_affordable, wanted)]
        limits = {self._name(sizes): sizes for sizes in run if sizes}
        self.limits = list(limits)
        self.beyond_limits = len(highest) < len(ranges) or highest not in run
        self.free_sizes = ", ".join(name for name, _ in self._places.values())
        first = {
            symbol: max(
                min(_C.first_step(size), highest.get(symbol, 4 * size) // 4), lowest[symbol]
            )
            for symbol, size in self._own.items()
        }
        steps = [
            {s: min(size << step, highest.get(s, size << step)) for s, size in first.items()}
            for step in range(_C.STEPS if first else 0)
        ]
        self._sizes = [*limits.values(), *steps]

    def _read_sizes(self) -> None:
        for node, value in zip(self._inputs, self._source, strict=True):
            if not isinstance(value, torch.Tensor):
                continue
            for dim, size in enumerate(map(_expression, node.meta["val"].shape)):
                unknown = size.subs(self._own)
                if len(unknown.free_symbols) != 1:
                    continue
                (symbol,) = unknown.free_symbols
                offset, factor = unknown.subs(symbol, 0), unknown.coeff(symbol)  # it is linear
                self._own[symbol] = int((value.shape[dim] - offset) / factor)
                self._places[symbol] = f"{node.name}.shape[{dim}]", size

    def _name(self, sizes: Sizes) -> str:
        places = map(self._places.__getitem__, sizes)
        return " and ".join(f"{name} = {size.subs(self._own | sizes)}" for name, size in places)

    def _is_affordable(self, sizes: Sizes) -> bool:
        made = tensors_in(
            [node.meta.get("val") for node in self._graph.nodes if node.op != "placeholder"]
        )
        counts = [_expression(tensor.numel()) for tensor in made]
        # What the given inputs need already is no obstacle, nor a size that depends on the data.
        values = {
            count: count.subs(self._own | sizes) for count in set(counts) if count.free_symbols
        }
        known = [int(values[n]) for n in counts if n in values and not values[n].free_symbols]
        return max(known, default=0) <= _LARGEST and sum(known) <= _ALL

    def call(self, number: int) -> list[Any]:
        sizes = self._own | self._sizes[number]

        def resize(example: Any, value: Any) -> Any:
            if isinstance(example, torch.SymInt):
                size = _expression(example).subs(sizes)
                return value if size.free_symbols else int(size)
            if not isinstance(value, torch.Tensor):
                return value
            shape = [int(_expression(size).subs(sizes)) for size in example.shape]
            return _C.resized(value, shape, self._dtype)

        pairs = zip(self._inputs, self._source, strict=True)
        return [resize(node.meta.get("val"), value) for node, value in pairs]
