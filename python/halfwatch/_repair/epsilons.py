"""Finds the epsilons that only keep a division from zero, and so may be raised to fp16's least."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import torch

from .exponents import Forms

FP16 = torch.finfo(torch.float16)
LEAST_SUBNORMAL = FP16.smallest_normal * FP16.eps
# An addend above this is part of the data.
_LARGEST = 1e-3
# fp16's least value to a lower power overflows.
_LOWEST_POWER = -0.5


def scaled_number(number: float, exponent: int, is_epsilon: bool) -> float:
    scaled = math.ldexp(number, -exponent)
    return max(scaled, LEAST_SUBNORMAL) if is_epsilon else scaled


def added_to(forms: Forms, position: int) -> bool:
    """Whether that number has the exponent of an operand, as a factor has not."""
    return forms.numbers[position] in forms.operands


@dataclasses.dataclass
class Path:
    """Where an epsilon goes if the data is zero."""

    powers: dict[int, float] = dataclasses.field(default_factory=dict)  # of it, by storage
    readers: set[int] = dataclasses.field(default_factory=set)


class Epsilons:
    def __init__(
        self, forms: Sequence[Forms | None], operands: Sequence[list[int]], storages: list[int]
    ) -> None:
        """`operands` has the storages that each node reads, and is empty for a view."""
        self._forms, self._operands, self._storages = forms, operands, storages
        self._readers: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        for node, read in enumerate(operands):
            for index, storage in enumerate(read):
                self._readers[storage].append((node, index))

    def path(self, node: int, number: float) -> Path | None:
        """None if the number does more than guard."""
        path = Path()
        return path if 0 < number <= _LARGEST and self._guards(node, 1, path) else None

    def _guards(self, node: int, power: float, path: Path) -> bool:
        """The node's result is the epsilon to that power, where the data is zero."""
        forms = self._forms[node]
        if forms is None or len(forms.results) != 1:
            return False
        storage = self._storages[forms.results[0][0]]
        path.powers[storage] = power
        if power < 0:
            return power >= _LOWEST_POWER
        readers = [reader for reader in self._readers[storage] if reader[0] > node]
        return bool(readers) and all(self._passes(*reader, power, path) for reader in readers)

    def _passes(self, node: int, index: int, power: float, path: Path) -> bool:
        forms = self._forms[node]
        if forms is None or len(forms.results) != 1 or len(forms.operands[index]) != 1:
            return False
        path.readers.add(node)
        ((letter, factor),) = forms.operands[index].items()
        own = forms.results[0][1].get(letter, 0) / factor
        if len(forms.operands) > 1:
            return own < 0 and power <= 1  # it is a denominator
        is_power = own < 0 or (0 < own <= 1 and not forms.numbers)
        return is_power and self._guards(node, power * own, path)
