"""Text in the forms that the library and its messages take."""

from typing import TypeVar, cast

T = TypeVar("T")


def as_utf8(value: T) -> T:
    """Text, or a list of it, with an escape for each lone surrogate, as a file name may have."""
    if isinstance(value, str):
        return cast(T, value.encode(errors="backslashreplace").decode())
    if isinstance(value, list | tuple):
        return cast(T, [as_utf8(item) for item in value])
    return value


def cause_of(error: BaseException) -> str:
    return " ".join(str(error).strip().partition("\n\n")[0].split()) or type(error).__name__
