"""What a probe says of its kernel. docs/reference.md has the format."""

import dataclasses
import json
import math
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import torch

from ..nodes import lines_of, module_of

T = TypeVar("T", bound=Hashable)
Json = dict[str, Any]

CASTS = ("aten::_to_copy", "aten::to", "prims::convert_element_type")


class Numbered(Generic[T]):
    """Gives each distinct item the next number."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._numbers: dict[T, int] = {}

    def __call__(self, item: T) -> int:
        if self._numbers.setdefault(item, len(self.items)) == len(self.items):
            self.items.append(item)
        return self._numbers[item]


@dataclasses.dataclass(frozen=True)
class Place:
    op: str
    module: str
    lines: tuple[str, ...]

    @staticmethod
    def of(node: torch.fx.Node) -> "Place":
        target = node.meta.get("original_aten") or node.target
        op = target._schema.name if hasattr(target, "_schema") else f"torch::{node.name}"
        if isinstance(target, torch._ops.HigherOrderOperator):
            op = f"higher_order::{target.name()}"
        # A node that a compiler pass has made may know nothing, but its neighbours do.
        near = (node, *node.users, *node.all_input_nodes)
        known = next((one for one in near if one.meta.get("stack_trace")), node)
        return Place(CASTS[0] if op in CASTS else op, module_of(known), tuple(lines_of(known)))


def name_for(places: list[Place]) -> str:
    """The one op, or all that were fused."""
    ops = list(dict.fromkeys(place.op for place in places))
    ops = [op for op in ops if op not in CASTS] or ops
    return ops[0] if len(ops) == 1 else "fused::" + "+".join(op.split("::")[-1] for op in ops)


def number(value: float) -> float | str:
    return float(value) if math.isfinite(value) else str(float(value))


class Description:
    """Tensors and sizes are the wrapper's own names and expressions, in the order passed."""

    def __init__(self) -> None:
        self.before: Numbered[str] = Numbered()
        self.after: Numbered[str] = Numbered()
        self.sizes: Numbered[Any] = Numbered()
        self.places: Numbered[Place] = Numbered()
        self.ops: list[Json] = []
        self.dispatched: Place | None = None
        self.released: list[str] = []

    def text(self, weights: dict[str, str]) -> str:
        whole: Json = {"ops": self.ops, "released": [self.after(name) for name in self.released]}
        if self.dispatched is not None:
            whole["dispatched"] = self.places(self.dispatched)
        whole |= {
            "before": len(self.before.items),
            "after": len(self.after.items),
            "sizes": len(self.sizes.items),
            "places": [dataclasses.asdict(place) for place in self.places.items],
            "weights": [
                [slot, weights[name]]
                for slot, name in enumerate(self.before.items)
                if name in weights
            ],
        }
        return json.dumps(whole, separators=(",", ":"))
