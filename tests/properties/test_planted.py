"""A seeded slice of the faults around PyTorch's op database. `make planted` runs more."""

import pytest

from planted import survey


@pytest.mark.filterwarnings("ignore")
def test_no_planted_fault_is_missed():
    counts, wrong = survey(seed=1, samples=1)
    assert sum(counts.values()) > 700
    assert not wrong, "\n".join(map(str, wrong))
