"""A seeded slice of the random programs. `make random-programs` runs 40,000."""

import collections
import random

from random_programs import failures, generate, show


def test_no_verdict_is_wrong_or_depends_on_how_it_is_reached():
    labels, wrong = collections.Counter(), []
    for i in range(1000):
        label, found = failures(generate(random.Random(f"0/{i}")))
        labels[label] += 1
        wrong += [f"{name}\n{show(program, name)}" for name, program in found.items()]
    assert labels["broken"] > 50 and labels["healthy"] > 500
    assert not wrong, "\n".join(wrong)
