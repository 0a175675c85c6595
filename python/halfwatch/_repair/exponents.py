"""The exponents in one call of an op, from its rule. See src/ops/exponents.h."""

import collections
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _C

# With one of these attributes, an ONNX op does more than its rule says.
_SPOILERS = {
    "Clip": ("min", "max"),
    "Pad": ("value",),
    "Resize": ("extrapolation_value",),
    **dict.fromkeys(("ScatterElements", "ScatterND"), ("reduction",)),
}

Form = Mapping[str, int]  # a sum of letters, each with its factor


@dataclasses.dataclass
class Call:
    """A node, as a rule needs to know it. It has no op if it is an input or a weight."""

    op: str = ""
    results: list[int | None] = dataclasses.field(default_factory=list)  # values, where read
    given: set[int] = dataclasses.field(default_factory=set)  # the positions of its arguments
    numbers: dict[int, float] = dataclasses.field(default_factory=dict)  # those that may change
    attributes: dict[str, int] = dataclasses.field(default_factory=dict)  # places in `numbers`
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    overload: str = ""
    count: int = 0  # of the elements in each mean that it takes, if that is fixed


@dataclasses.dataclass
class Forms:
    """The exponents in one call."""

    operands: list[Form]
    results: list[tuple[int, Form]]  # of values
    numbers: dict[int, Form] = dataclasses.field(default_factory=dict)
    zeros: list[Form] = dataclasses.field(default_factory=list)  # of what cannot be scaled
    inside: Form = dataclasses.field(default_factory=dict)
    epsilon: int | None = None  # its position


@functools.cache
def _form(text: str) -> Form:
    terms = re.findall(r"(-?)(\d*)([A-Z])", text)
    return {letter: int(sign + (factor or "1")) for sign, factor, letter in terms}


def _rule_of(call: Call) -> str:
    options = call.options
    counts = call.op.endswith("norm") and 0 in (options.get("ord"), options.get("p"))
    if counts or any(options.get(x, 0) not in (0, "none") for x in _SPOILERS.get(call.op, ())):
        return ""
    return _C.exponent_rule(call.op, call.overload, options.get("exponent", 0))


def _slots(words: list[str], count: int) -> dict[int, str]:
    if words and words[-1].endswith("*"):
        words = words + words[-1:] * (count - len(words))
    return {position: word for position, word in enumerate(words) if word != "_"}


def _product(operands: Sequence[tuple[int, int]], results: dict[int, int]) -> Forms:
    total = collections.Counter(f"V{value}" for _, value in operands)
    return Forms(
        [{f"V{value}": 1} for _, value in operands], [(x, total) for x in results.values()]
    )


def forms_of(
    call: Call, operands: Sequence[tuple[int, int]], results: dict[int, int]
) -> Forms | None:
    """None if no rule holds. Of the floats alone, `operands` has the position and the value of
    each that the op reads, and `results` the value of each that is read."""
    if not (rule := _rule_of(call)):
        return None
    if "..." in rule:
        return _product(operands, results)
    before, after, inside = [*re.split(r"->|\|", rule), ""][:3]
    named = dict(word.split("=") for word in before.split() if "=" in word)
    slots = _slots([x for x in before.split() if "=" not in x], max(call.given, default=0) + 1)
    made = _slots(after.split(), len(call.results))
    read = {position for position, _ in operands}
    if not (read <= slots.keys() and results.keys() <= made.keys()):
        return None

    forms = Forms(
        [_form(slots[position]) for position, _ in operands],
        [(value, _form(made[index])) for index, value in results.items()],
        inside=_form(inside or made.get(0, "")),
    )
    if 0 in made and 0 not in results and call.results[0] is not None:  # it gives integers
        forms.zeros.append(_form(made[0]))
    for position, slot in list(slots.items()):
        if position in call.given:
            continue
        if "!" in slot:
            forms.zeros.append(_form(slot))
        elif "?" not in slot:
            return None
        del slots[position]
    slots.update({call.attributes[name]: slot for name, slot in named.items()})
    for position, slot in slots.items():
        if position in call.numbers:
            forms.numbers[position] = _form(slot)
            forms.epsilon = position if "~" in slot else forms.epsilon
        elif position not in read:
            forms.zeros.append(_form(slot))
    return forms
