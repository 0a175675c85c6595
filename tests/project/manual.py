"""The code blocks of the manual's pages."""

import re

from commands import ROOT


def blocks(page):
    """Each block's language and text, in order."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def examples(page):
    """The blocks, each with the output that the page shows for it, or an empty one."""
    found = blocks(page)
    for (language, code), (following, text) in zip(found, [*found[1:], ("", "")], strict=True):
        if language != "text":
            yield language, code, text if following == "text" else ""


def assert_shows(output, shown):
    """A page may leave lines out, and put ... for a part of one."""
    lines = (re.escape(line).replace(r"\.\.\.", ".*") for line in shown.splitlines())
    assert re.search(r"\n(?:.*\n)*?".join(lines), output), f"{output}\ndoes not have\n{shown}"
