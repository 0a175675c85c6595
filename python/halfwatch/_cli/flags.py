"""Gives argparse the flags of the compiled command, from that command's own tables."""

import argparse
from pathlib import Path
from typing import Any

from .. import _C

# How argparse reads a value, by its placeholder.
KINDS: dict[str, dict[str, Any]] = {
    "": {"action": "store_true"},
    "OP@SCOPE": {"action": "append"},
    "INPUT": {"action": "append"},
    "BITS": {"type": float},
    "SHARE": {"type": float},
    "N": {"type": int},
    "DIR": {"type": Path},
}
OPTIONS = [(f"--{name.replace('_', '-')}", *rest) for name, *rest in _C.OPTIONS]
TABLE = {row[0].split(",")[-1]: row for row in (*_C.FLAGS, *OPTIONS)}


def add(parser: argparse.ArgumentParser, flag: str, **own: Any) -> None:
    names, placeholder, text = TABLE[flag]
    shown: dict[str, Any] = {"help": text[0].lower() + text[1:]}
    if placeholder:
        shown["metavar"] = placeholder
    keywords = KINDS.get(placeholder, {}) | shown | own
    parser.add_argument(*names.split(","), **keywords)
