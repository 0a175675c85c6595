"""Builds the formula for one element that a fused kernel stores; see docs/reference.md."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from .description import CASTS, Description, Json, Place, number

# Beyond this a kernel is described, but cannot be replayed.
MOST_INSTRUCTIONS = 4096

# The functions of index expressions, by the names of their classes.
INDEX_FUNCTIONS = {
    "Add": "add",
    "Mul": "mul",
    "Min": "minimum",
    "Max": "maximum",
    "Abs": "abs",
    "Mod": "remainder",
    "PythonMod": "remainder",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "IntTrueDiv": "div",
    "FloatTrueDiv": "div",
    "Pow": "pow",
    "PowByNatural": "pow",
    "FloatPow": "pow",
    "floor": "floor",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
}


class TooLongError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Term:
    """An instruction, by number."""

    number: int


class Formula:
    def __init__(self, description: Description) -> None:
        self._description = description
        self._instructions: list[tuple[str, Any, tuple[Term, ...], Place | None]] = []
        self._known: dict[tuple[str, str, tuple[Term, ...]], Term] = {}
        self._bound: dict[sympy.Symbol, Term] = {}
        self.ranges: dict[sympy.Symbol, sympy.Expr] = {}
        self.place: Place | None = None  # of the instructions that are being added

    def add(self, name: str, *operands: Term, attribute: Any = None, placed: bool = True) -> Term:
        key = (name, repr(attribute), operands)
        if key not in self._known:
            if len(self._instructions) == MOST_INSTRUCTIONS:
                raise TooLongError
            self._known[key] = Term(len(self._instructions))
            self._instructions.append((name, attribute, operands, self.place if placed else None))
        return self._known[key]

    def constant(self, value: float) -> Term:
        return self.add("constant", attribute=number(value), placed=False)

    def load(self, buffer: str, offset: sympy.Expr) -> Term:
        slot = self._description.before(buffer)
        return self.add("load", self.index(offset), attribute=slot, placed=False)

    def unknown(self, operands: Sequence[Term]) -> Term:
        """Something that cannot be run again."""
        first = self.add("unknown", *operands[:1], attribute=len(self._instructions))
        return functools.reduce(lambda a, b: self.add("unknown", a, b), operands[1:], first)

    def symbol_for(self, term: Term, count: sympy.Expr) -> sympy.Symbol:
        """Lets index expressions use a term, whose values are below `count`."""
        symbol = sympy.Symbol(
            f"term{term.number}_{len(self._bound)}", integer=True, nonnegative=True
        )
        self._bound[symbol], self.ranges[symbol] = term, count
        return symbol

    def step(self, count: sympy.Expr) -> Term:
        return self.add("step", self.index(count), attribute=len(self._instructions), placed=False)

    def index(self, expression: Any) -> Term:
        expression = sympy.sympify(expression)
        if expression in self._bound:
            return self._bound[expression]
        if expression.is_number:
            return self.constant(float(expression))
        if not expression.free_symbols & self._bound.keys():
            return self.add("size", attribute=self._description.sizes(expression), placed=False)
        kind = type(expression).__name__
        operands = [self.index(part) for part in expression.args]
        add = functools.partial(self.add, placed=False)
        if kind in ("Identity", "ToFloat"):
            return operands[0]
        if kind == "ModularIndexing":
            return add("remainder", add("floordiv", *operands[:2]), operands[2])
        if kind not in INDEX_FUNCTIONS:
            return self.unknown(operands)
        if len(operands) == 1:
            return add(INDEX_FUNCTIONS[kind], operands[0])
        return functools.reduce(functools.partial(add, INDEX_FUNCTIONS[kind]), operands)

    def reduction(self, kind: str, value: Any, key: Term, step: Term) -> Term | tuple[Term, ...]:
        """`value` may depend on nothing but `key` and `step`."""
        add = self.add
        count = self._instructions[step.number][2][0]

        def fold(function: str, term: Term) -> Term:
            return add("reduce", term, key, step, attribute=function)

        def squared_distance(a: Term, b: Term) -> Term:
            return add("mul", add("sub", a, b), add("sub", a, b))

        def place_of(function: str) -> Term:
            term, position = value if isinstance(value, tuple) else (value, step)
            found = add("eq", term, fold(function, term))
            return fold("minimum", add("where", found, position, self.constant(2**53)))

        def moments() -> tuple[Term, ...]:
            mean = add("div", fold("add", value), count)
            return mean, fold("add", squared_distance(value, mean)), count

        def combined_moments() -> tuple[Term, ...]:
            means, squares, weights = value
            weight = fold("add", weights)
            mean = add("div", fold("add", add("mul", means, weights)), weight)
            shift = add("mul", weights, squared_distance(means, mean))
            return mean, fold("add", add("add", squares, shift)), weight

        def softmax_statistics() -> tuple[Term, ...]:
            term, weight = value if isinstance(value, tuple) else (value, self.constant(1))
            largest = fold("maximum", term)
            return largest, fold("add", add("mul", weight, add("exp", add("sub", term, largest))))

        kinds: dict[str, Callable[[], Term | tuple[Term, ...]]] = {
            "sum": lambda: fold("add", value),
            "dot": lambda: fold("add", value),
            "prod": lambda: fold("mul", value),
            "min": lambda: fold("minimum", value),
            "max": lambda: fold("maximum", value),
            "fmax": lambda: fold("maximum", value),
            "any": lambda: fold("logical_or", value),
            "argmin": lambda: place_of("minimum"),
            "argmax": lambda: place_of("maximum"),
            "welford_reduce": moments,
            "welford_combine": combined_moments,
            "online_softmax_reduce": softmax_statistics,
        }
        if kind in kinds:
            return kinds[kind]()
        unknown = self.unknown(value if isinstance(value, tuple) else [value])
        return (unknown, unknown) if kind.endswith("_with_value") else unknown

    def places_behind(self, result: Term) -> list[Place]:
        """The ops that compute the result, in order. The last one is no cast, if any is not."""
        needed = {result}
        places = []
        for i in range(result.number, -1, -1):
            name, _, operands, place = self._instructions[i]
            if Term(i) in needed and name != "load":
                needed.update(operands)
                places += [place] if place is not None else []
        return sorted(reversed(places), key=lambda place: place.op not in CASTS)

    def reads(self) -> list[int]:
        return list(dict.fromkeys(slot for name, slot, *_ in self._instructions if name == "load"))

    def to_json(self, result: Term) -> Json:
        places = self._description.places
        instructions = [
            [name, place and places(place), attribute, *(operand.number for operand in operands)]
            for name, attribute, operands, place in self._instructions
        ]
        return {"instructions": instructions, "result": result.number}
