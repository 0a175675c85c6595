"""The module path and the lines that a node of a traced graph remembers."""

import re

import torch

from .._base import version
from .._base.text import as_utf8

MOST_LINES = 5
_NOT_THE_USERS = tuple(f"{folder}/" for folder in torch.__path__)
_GENERATED = "<eval_with_key>"


def module_of(node: torch.fx.Node) -> str:
    """As named_modules() spells it, from the module that was traced."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path: str = next(reversed(stack.values()), ("",))[0]
    # Dynamo spells it as code, such as L['self']._modules['layers'][0].
    if root := re.match(r"[LG]\['[^']*'\]", path):
        code = path[root.end() :].replace("._modules[", "[")
        path = re.sub(r"\['?(.*?)'?\]", r".\1", code).removeprefix(".")
    return as_utf8(path)


def code_of(node: torch.fx.Node) -> str:
    """The text of the innermost line, or "" if the graph does not have it."""
    frames = (node.meta.get("stack_trace") or "").split('File "')[1:]
    own = [frame for frame in frames if "/torch/" not in frame.partition('"')[0]]
    return "".join(frame.partition("\n")[2] for frame in (own or frames)[-1:])


def lines_of(node: torch.fx.Node) -> list[str]:
    """The user's "file:line", innermost first. The graph may be from another machine."""
    trace = node.meta.get("fwd_stack_trace") or node.meta.get("stack_trace") or ""
    return lines_in_traceback(trace)


def lines_in_traceback(trace: str) -> list[str]:
    return lines_in(re.findall(r'File "(.+?)", line (\d+)', trace))


def lines_in(frames: list[tuple[str, str]]) -> list[str]:
    """From the file and the line of each frame, outermost first."""
    frames = [frame for frame in frames if not frame[0].startswith(f"{version.HERE}/")]
    own = [
        frame
        for frame in frames
        if "/torch/nn/" not in frame[0] and not frame[0].startswith((_GENERATED, *_NOT_THE_USERS))
    ]
    lines = [":".join(frame) for frame in reversed(own or frames)]
    # Where a library's frames would take all the places, the program's own has the last.
    first_own = next((line for line in lines if "-packages/" not in line), None)
    if first_own and first_own not in lines[:MOST_LINES]:
        lines[MOST_LINES - 1] = first_own
    return as_utf8(lines[:MOST_LINES])
