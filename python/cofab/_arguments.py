"""Checks and conversions of what users pass."""

import array
import math
import operator
from collections.abc import Callable, Iterable
from datetime import timedelta
from numbers import Real
from typing import Any, Literal, SupportsIndex, TypeAlias, TypeVar, get_args

from ._errors import error

T = TypeVar("T")

Integers: TypeAlias = Iterable[SupportsIndex]
Access: TypeAlias = Literal["local", "remote_read", "remote_write", "remote_read_write"]

_LONGEST_TIME = 365 * 24 * 3600


def unsigned(value: SupportsIndex, name: str, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, and got {type(value).__name__}") from None
    if not 0 <= number < 1 << bits:
        raise error("out_of_range", f"{name} must be from 0 to 2**{bits} - 1, and is {number}")
    return number


def unsigned_array(values: Any, name: str) -> object:
    """A buffer of 64-bit integers. A negative one that is not caught here is later found to be out of range."""
    try:
        view = memoryview(values)
    except TypeError:
        pass
    else:
        if view.ndim != 1:
            raise error("invalid_argument", f"{name} must have one dimension, and has {view.ndim}")
        if view.format in ("l", "L", "q", "Q") and view.itemsize == 8 and view.contiguous:
            return view
    try:
        return array.array("Q", values.tolist() if hasattr(values, "tolist") else list(values))
    except TypeError as failure:
        raise TypeError(f"{name} must be integers, in host memory: {failure}") from None
    except OverflowError:
        raise error("out_of_range", f"{name} must each be from 0 to 2**64 - 1") from None


def sizes_of(size: Any, name: str = "size") -> object:
    # An array of no dimensions has `__iter__` too.
    several = isinstance(size, Iterable) and getattr(size, "ndim", 1) != 0
    return unsigned_array(size if several else (size,), name)


def rows_of(values: Any, count: int | None, name: str, convert: Callable[[Any, str], object]) -> list[object]:
    """A buffer for each of `count` regions, from shared values or from a row for each. None is a lone region."""
    if count is None:
        return [convert(values, name)]
    if isinstance(values, list | tuple):
        has_rows = bool(values) and isinstance(values[0], Iterable) and getattr(values[0], "ndim", 1) != 0
    else:
        has_rows = getattr(values, "ndim", 1) == 2
    if not has_rows:
        return [convert(values, name)] * count
    if len(values) != count:
        raise error("invalid_argument", f"a batch has {count} regions, and {name} has {len(values)} rows")
    return [convert(row, name) for row in values]


def duration(seconds: float, name: str) -> timedelta:
    if not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be a number of seconds, and got {type(seconds).__name__}")
    if not 0 <= seconds <= _LONGEST_TIME:
        raise error("invalid_argument", f"{name} must be from 0 to {_LONGEST_TIME} seconds, and is {seconds}")
    return timedelta(seconds=seconds)


def seconds_of(timeout: float) -> float:
    """What is left of a deadline that has passed is negative, and counts as 0."""
    if not isinstance(timeout, (float, int, Real)):
        raise TypeError(f"timeout must be a number of seconds or None, and got {type(timeout).__name__}")
    if math.isnan(timeout):
        raise error("invalid_argument", "timeout must be a number of seconds, and is nan")
    return min(max(float(timeout), 0.0), _LONGEST_TIME)


def choice(value: str, name: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise error("invalid_argument", f"{name} must be one of {', '.join(choices)}, and is {value!r}")
    return choices.index(value)


def rights(access: Access) -> int:
    return choice(access, "access", get_args(Access))


def expect(value: object, kind: type[T], name: str) -> T:
    if not isinstance(value, kind):
        if type(value).__module__ == "cofab.sync" and type(value).__name__ == kind.__name__:
            raise TypeError(f"{name} is from cofab.sync, whose objects do not mix with asyncio's: use one or the other")
        raise TypeError(f"{name} must be a {kind.__name__}, and got {type(value).__name__}")
    return value


def names(values: str | Iterable[str], name: str) -> list[str]:
    return [values] if isinstance(values, str) else [expect(value, str, f"each of {name}") for value in values]


def gpu_number(value: int) -> int:
    if not 0 <= operator.index(value) < 2**31:
        raise error("invalid_argument", f"there is no GPU {value}: they are numbered from 0")
    return operator.index(value)
