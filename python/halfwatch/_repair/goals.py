"""The linear program whose solution has the exponents that let a program's values fit.

To leave every exponent at 0 satisfies each rule, so the ranges are goals with a price. In falling
order: no value overflows, no row is subnormal, few multiplications are inserted, there are bits to
spare, and the exponents are small.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

from .. import _C
from .epsilons import FP16, Epsilons, added_to
from .exponents import Call, Form, Forms, forms_of
from .highs import INFINITY, LinearProgram, Sum

Access = _C.Ranges.Access

_FURTHEST = 100  # an exponent, so that fp32 has its power
_SPARE_BITS = 4
# The price of each bit.
_OVERFLOW = 1e4
SUBNORMAL = 10
_SHIFT = 1
_TIGHT_ABOVE, _TIGHT_BELOW = 0.1, 0.05
SIZE = 0.001


def _minus(left: Sum, right: Sum) -> Sum:
    total = collections.defaultdict(float, left)
    for variable, factor in right.items():
        total[variable] -= factor
    return {variable: factor for variable, factor in total.items() if factor}


def _at(terms: Sum, solution: Sequence[float]) -> float:
    return sum(factor * solution[variable] for variable, factor in terms.items())


@dataclasses.dataclass
class _Node:
    operands: list[Sum] = dataclasses.field(default_factory=list)
    numbers: dict[int, Sum] = dataclasses.field(default_factory=dict)
    epsilons: list[int] = dataclasses.field(default_factory=list)
    guarded: set[int] = dataclasses.field(default_factory=set)
    inside: Sum = dataclasses.field(default_factory=dict)
    lift: Sum = dataclasses.field(default_factory=dict)


class Problem:
    def __init__(
        self,
        ranges: _C.Ranges,
        calls: Sequence[Call],
        unscaled: Collection[int],
        lifted: Collection[int] = (),
    ) -> None:
        """The means in `lifted` may be written as a sum and a multiplication."""
        self._lifted = lifted
        self._values, self._nodes, self._calls = ranges.values, ranges.nodes, calls
        self._most, self._least = ranges.most, ranges.least
        self._operands = [node.operands for node in self._nodes]
        self.program = LinearProgram()
        self.is_tight = False  # some value does not fit as it is
        self.overflows: list[int] = []  # slacks
        self.shifts: list[tuple[int, int, float]] = []  # slacks for each way, and a price
        self.wishes: list[tuple[Sum, float, float, float]] = []  # with bounds and a price
        self._quiet: dict[int, int] = {}  # a slack for each storage, however often it is read
        self._forms = [self._forms_of(index) for index in range(len(calls))]
        self._scales = [_Node() for _ in calls]
        self._guarded = self._find_epsilons()
        # fp16's least value bounds these, whatever the scale.
        self._inverses = {storage for storage, power in self._guarded.items() if power < 0}
        self._exponents = self._add_storages({self._values[x].storage for x in unscaled})
        for index, call in enumerate(calls):
            if call.op:
                self._add_node(index)

    def _add_storages(self, unscaled: set[int]) -> dict[int, Sum]:
        exponents: dict[int, Sum] = {}
        for value in self._values:
            if not value.real or value.storage in exponents:
                continue
            if value.unscaled or value.storage in unscaled:
                exponents[value.storage] = {}
                continue
            exponent = exponents[value.storage] = {self.program.integer(_FURTHEST): 1}
            self.wishes.append((exponent, 0, 0, SIZE))
            if value.mask:  # which would overflow
                self.program.require(exponent, least=0)
            if not value.unlimited:
                self._fit(exponent, value.peak, value.quietest, value.storage)
        return exponents

    def _exponent(self, value: int) -> Sum:
        return self._exponents.get(self._values[value].storage, {})

    def _forms_of(self, index: int) -> Forms | None:
        call = self._calls[index]
        if self._nodes[index].opaque:
            return None
        operands = [(operand.position, operand.value) for operand in self._operands[index]]
        return forms_of(call, operands, self._results(call))

    def _results(self, call: Call) -> dict[int, int]:
        return {i: x for i, x in enumerate(call.results) if x is not None and self._values[x].real}

    def _find_epsilons(self) -> dict[int, float]:
        """Returns the storages that hold a power of one where the data is zero."""
        guarded: dict[int, float] = {}
        storages = [value.storage for value in self._values]
        read = [
            [] if node.view else [storages[operand.value] for operand in operands]
            for node, operands in zip(self._nodes, self._operands, strict=True)
        ]
        epsilons = Epsilons(self._forms, read, storages)
        for index, forms in enumerate(self._forms):
            if forms is None or self._nodes[index].wide:
                continue
            for position in forms.numbers:
                number = self._calls[index].numbers[position]
                if position == forms.epsilon:  # a fused norm holds it in fp32
                    continue
                if added_to(forms, position) and (path := epsilons.path(index, number)):
                    self._scales[index].epsilons.append(position)
                    self._scales[index].guarded |= path.readers
                    guarded |= path.powers
        return guarded

    def _below(self, exponent: Sum, peak: float, most: float, spare: int = _SPARE_BITS) -> None:
        if exponent and 0 < peak < INFINITY:
            least = math.ceil(math.log2(peak / most))
            self.is_tight |= least > 0
            self.overflows.append(slack := self.program.slack(_OVERFLOW))
            self.program.require({**exponent, slack: 1}, least=least)
            self.wishes.append((exponent, least + spare, INFINITY, _TIGHT_ABOVE))

    def _above(self, exponent: Sum, size: float, least: float, slack: int | None = None) -> None:
        if exponent and 0 < size < INFINITY:
            most = math.floor(math.log2(size / least))
            self.is_tight |= most < 0
            slack = self.program.slack(SUBNORMAL) if slack is None else slack
            self.program.require({**exponent, slack: -1}, most=most)
            wish = max(most - _SPARE_BITS, 0) if most >= 0 else most - _SPARE_BITS
            self.wishes.append((exponent, -INFINITY, wish, _TIGHT_BELOW))

    def _fit(self, exponent: Sum, peak: float, quietest: float, storage: int) -> None:
        if storage not in self._quiet:
            self._quiet[storage] = self.program.slack(SUBNORMAL)
            value = self._values[storage]
            if value.unscaled and not value.unlimited and quietest < self._least:
                self.program.lower[-1] = -math.floor(math.log2(quietest / self._least))
        if storage not in self._inverses:
            self._below(exponent, peak, self._most)
        self._above(exponent, quietest, self._least, self._quiet[storage])

    def _equal(self, left: Sum, right: Sum) -> None:
        if difference := _minus(left, right):
            self.program.require(difference, 0, 0)

    def _add_node(self, index: int) -> None:
        node, scales, forms = self._nodes[index], self._scales[index], self._forms[index]
        operands = self._operands[index]
        if forms is None:
            if node.view:  # its result is what it views
                forms = Forms([{"A": 1} if x.position == 0 else {} for x in operands], [])
            else:
                made = self._results(self._calls[index]).values()
                forms = Forms([{}] * len(operands), [(value, {}) for value in made])
        letters: dict[str, int] = collections.defaultdict(lambda: self.program.integer(_FURTHEST))

        def terms(form: Form) -> Sum:
            return {letters[letter]: factor for letter, factor in form.items()}

        for value, form in forms.results:
            if index in self._lifted:
                self._add_lift(index, terms(form), value)
            else:
                self._equal(terms(form), self._exponent(value))
        for form in forms.zeros:
            self._equal(terms(form), {})
        scales.operands = [terms(form) for form in forms.operands]
        scales.numbers = {position: terms(form) for position, form in forms.numbers.items()}
        scales.inside = terms(forms.inside)
        for operand, exponent in zip(operands, scales.operands, strict=True):
            self._add_operand(node, operand, exponent)
        for position in forms.numbers:
            self._add_number(index, forms, position)
        if node.wide or node.inside == 0:
            return
        self._below(scales.inside, node.inside, self._most)
        if forms.epsilon is not None and operands:  # a variance
            self._above(scales.inside, self._values[operands[0].value].quietest ** 2, self._least)

    def _add_lift(self, index: int, total: Sum, result: int) -> None:
        mean, count = self._values[result], self._calls[index].count
        lift = self._scales[index].lift = _minus(total, self._exponent(result))
        self._below(total, mean.peak * count, self._most)
        self._above(total, mean.quietest * count, self._least)
        self._below(_minus({}, lift), 1 / count, FP16.max, spare=0)
        self._above(_minus({}, lift), 1 / count, FP16.smallest_normal)
        self._add_shift(lift, _SHIFT)

    def faint_means(self, solution: Sequence[float]) -> set[int]:
        """The mean of the squares has the widest range in a norm: from the quietest row to an
        outlier's square. Their sum has as much less as there are of them."""
        faint = set()
        for index, call in enumerate(self._calls):
            if call.count < 2 or not (forms := self._forms[index]) or self._nodes[index].wide:
                continue
            for value, _ in forms.results:
                exponent = round(_at(self._exponent(value), solution))
                if math.ldexp(self._values[value].quietest, -exponent) < self._least:
                    faint.add(index)
        return faint

    def _add_shift(self, bits: Sum, price: float) -> None:
        if bits:
            up, down = self.program.slack(price), self.program.slack(price)
            self.program.require({**bits, up: -1, down: 1}, 0, 0)
            self.shifts.append((up, down, price))

    def _add_operand(self, node: "_C.Ranges.Node", operand: "_C.Ranges.Operand", read: Sum) -> None:
        value, stored = self._values[operand.value], self._exponent(operand.value)
        if operand.access == Access.zeros:
            return
        if operand.access == Access.as_stored or value.storage in self._guarded:
            self._equal(stored, read)
        else:  # one in fp32 is dearer, since the goal is to have none
            price = _SHIFT * (2 if node.wide or value.unlimited else 1)
            self._add_shift(_minus(stored, read), price)
        if not node.wide and not node.view:
            self._fit(read, operand.peak, value.quietest, value.storage)

    def _add_number(self, index: int, forms: Forms, position: int) -> None:
        node, scales = self._nodes[index], self._scales[index]
        exponent, size = scales.numbers[position], abs(self._calls[index].numbers[position])
        if not exponent or size == 0 or not math.isfinite(size):
            return
        if position in node.masks:
            self.program.require(exponent, least=0)
        if position in node.masks or node.wide:
            return
        self._below(exponent, size, FP16.max, spare=0)
        if position in scales.epsilons or position == forms.epsilon:
            return
        if size >= FP16.smallest_normal or not added_to(forms, position):
            self._above(exponent, size, FP16.smallest_normal)
        else:  # it counts where the data is zero, which the inputs may not show
            self.program.require(exponent, most=0)

    def scales(self, solution: Sequence[float]) -> _C.Scales:
        def at(terms: Sum) -> int:
            return round(_at(terms, solution))

        return _C.Scales(
            [at(self._exponent(i)) if value.real else 0 for i, value in enumerate(self._values)],
            [
                _C.Scales.Node(
                    [at(terms) for terms in node.operands],
                    {place: bits for place, terms in node.numbers.items() if (bits := at(terms))},
                    node.epsilons,
                    node.guarded,
                    at(node.inside),
                    at(node.lift),
                )
                for node in self._scales
            ],
            self._inverses,
        )
