"""Refuses to load the compiled binding beside a torch that it was not built for."""

import re
from pathlib import Path

import torch

HERE = Path(__file__).parents[1]


def check_torch() -> None:
    recorded = HERE / "torch_version.txt"
    if not recorded.exists():
        raise ImportError(f"halfwatch in {HERE} has not been built: install it with pip")
    built = recorded.read_text().strip()
    if re.split(r"[^\d.]", torch.__version__)[0].rstrip(".") != built:
        raise ImportError(
            f"halfwatch was built for torch {built}, but torch {torch.__version__} is installed. "
            f"Install torch=={built}, or build halfwatch again: "
            "pip install --force-reinstall --no-deps --no-cache-dir <its source>"
        )


check_torch()
