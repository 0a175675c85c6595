"""Finds the epsilons that only keep a division from zero, and so may be raised to fp16's least."""

import collections
from collections.abc import Sequence

from .exponents import Forms

# An addend above this is part of the data.
_LARGEST = 1e-3
# fp16's least value to a lower power overflows.
_LOWEST_POWER = -0.5


def added_to(forms: Forms, position: int) -> bool:
    """Whether that number has the exponent of an operand, as a factor has not."""
    return forms.numbers[position] in forms.operands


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

    def path(self, node: int, number: float) -> set[int] | None:
        """The storages that the epsilon passes through, or None if it does more than guard."""
        if not 0 < number <= _LARGEST:
            return None
        path: set[int] = set()
        return path if self._guards(node, 1, path) else None

    def _guards(self, node: int, power: float, path: set[int]) -> bool:
        """The node's result is the epsilon to that power, where the data is zero."""
        forms = self._forms[node]
        if forms is None or len(forms.results) != 1:
            return False
        storage = self._storages[forms.results[0][0]]
        path.add(storage)
        if power < 0:
            return power >= _LOWEST_POWER
        readers = [reader for reader in self._readers[storage] if reader[0] > node]
        return bool(readers) and all(self._passes(*reader, power, path) for reader in readers)

    def _passes(self, node: int, index: int, power: float, path: set[int]) -> bool:
        forms = self._forms[node]
        if forms is None or len(forms.results) != 1 or len(forms.operands[index]) != 1:
            return False
        ((letter, factor),) = forms.operands[index].items()
        own = forms.results[0][1].get(letter, 0) / factor
        if len(forms.operands) > 1:
            return own < 0 and power <= 1  # it is a denominator
        is_power = own < 0 or (0 < own <= 1 and not forms.numbers)
        return is_power and self._guards(node, power * own, path)
