"""Makes a blocking class from an asyncio one, so that each operation has one definition."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from ._operations import block

T = TypeVar("T")
R = TypeVar("R")
F = TypeVar("F")
P = ParamSpec("P")

_TIMEOUT = inspect.Parameter("timeout", inspect.Parameter.KEYWORD_ONLY, default=None, annotation="float | None")
_NO_MUTEX = nullcontext()


class Face(Generic[T]):
    """Holds an object of the asyncio class `of`, and takes the same arguments."""

    _of: T
    _kind: ClassVar[type]

    def __init_subclass__(cls, of: type | None = None) -> None:
        super().__init_subclass__()
        if of:
            cls._kind = of
            cls.__signature__ = inspect.signature(of)  # type: ignore[attr-defined]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._of = self._kind(*map(behind, arguments), **{name: behind(value) for name, value in options.items()})

    @classmethod
    def _around(cls, made: T) -> Self:
        face = cls.__new__(cls)
        face._of = made
        return face

    def _mutex(self) -> AbstractContextManager[object]:
        """What guards the state that the object keeps in Python."""
        return _NO_MUTEX

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Face) and self._of is other._of

    def __hash__(self) -> int:
        return id(self._of)

    def __repr__(self) -> str:
        return repr(self._of).replace("<cofab.", "<cofab.sync.", 1)


class Closing(Face[T]):
    """A face whose `with` is its object's `async with`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        block(self._of.__aexit__(*exception), None, self._mutex())  # type: ignore[attr-defined]


class Iterating(Face[T], Generic[T, R]):
    """A face whose `for` is its object's `async for`."""

    def _next(self, source: Any, timeout: float | None) -> Any:
        try:
            return block(source.__anext__(), timeout, self._mutex())
        except StopAsyncIteration:
            raise StopIteration from None

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> R:
        return self._next(self._of, None)  # type: ignore[no-any-return]


class Stepping(Iterating[T, R]):
    """One whose object has no other way to wait for a single value."""

    def next(self, *, timeout: float | None = None) -> R | None:
        """The next value, or None after the last."""
        try:
            return self._next(self._of, timeout)  # type: ignore[no-any-return]
        except StopIteration:
            return None


def behind(value: Any) -> Any:
    if isinstance(value, Face):
        return value._of
    if hasattr(value, "__aexit__") and type(value).__module__ == "cofab":
        kind = type(value).__name__
        raise TypeError(f"this {kind} is asyncio's, whose objects do not mix with cofab.sync's: use one or the other")
    return value


@overload
def blocking(operation: Callable[..., Coroutine[Any, Any, R]]) -> Callable[..., R]: ...
@overload
def blocking(operation: Callable[..., Coroutine[Any, Any, R]], gives: Callable[[R], F]) -> Callable[..., F]: ...
def blocking(operation: Callable[..., Any], gives: Callable[[Any], Any] | None = None) -> Callable[..., Any]:
    """The method that blocks where `operation` awaits. It takes `timeout`, unless that does so itself."""
    signature = inspect.signature(operation)
    has_timeout = "timeout" in signature.parameters

    @functools.wraps(operation)
    def method(self: Face[Any], *arguments: Any, timeout: float | None = None, **options: Any) -> Any:
        if has_timeout:
            options["timeout"], timeout = timeout, None
        try:
            result = block(operation(self._of, *arguments, **options), timeout, self._mutex())
        finally:
            del arguments, options  # A failure's traceback keeps this frame, and would keep a block from its pool.
        return gives(result) if gives else result

    if not has_timeout:
        signature = signature.replace(parameters=[*signature.parameters.values(), _TIMEOUT])
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


@overload
def same(plain: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]: ...
@overload
def same(plain: Callable[Concatenate[Any, P], R], gives: Callable[[R], F]) -> Callable[Concatenate[Any, P], F]: ...
def same(plain: Callable[..., Any], gives: Callable[[Any], Any] | None = None) -> Callable[..., Any]:
    """A method that does not wait, and so is the same on both faces."""

    @functools.wraps(plain)
    def method(self: Face[Any], *arguments: Any, **options: Any) -> Any:
        with self._mutex():
            result = plain(self._of, *arguments, **options)
        return gives(result) if gives else result

    return method


def attribute(name: str, of: type) -> Any:
    return property(lambda self: getattr(self._of, name), doc=getattr(of, name).__doc__ if hasattr(of, name) else name)
