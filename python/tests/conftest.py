"""Runs coroutine tests on both event loops, and gives them runtimes and sessions."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import pytest
from support import ANY_PORT, EMULATED, Pair, connect

import cofab

# Named on the command line, these are collected all the same, and fail without their library.
NEEDS = {"test_torch.py": "torch", "test_ray.py": "ray", "test_inference.py": "transformers"}
collect_ignore = [name for name, library in NEEDS.items() if not find_spec(library)]

LoopFactory = Callable[[], asyncio.AbstractEventLoop]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if inspect.iscoroutinefunction(metafunc.function):
        plain = EMULATED or getattr(metafunc.module, "ASYNCIO_ONLY", False)
        plain = plain or metafunc.definition.get_closest_marker("once")
        metafunc.parametrize("event_loop", ["asyncio"] if plain else ["asyncio", "uvloop"], indirect=True)


@pytest.fixture(autouse=True)
def event_loop(request: pytest.FixtureRequest) -> LoopFactory:
    if getattr(request, "param", None) != "uvloop":
        return asyncio.new_event_loop
    import uvloop

    return uvloop.new_event_loop


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    unhandled: list[dict[str, Any]] = []
    with asyncio.Runner(loop_factory=pyfuncitem.funcargs["event_loop"]) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: unhandled.append(context))
        runner.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    assert not unhandled
    return True


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """The line that ./dev adds up."""
    passed, failed, errors, skipped = (
        len(terminalreporter.stats.get(kind, [])) for kind in ("passed", "failed", "error", "skipped")
    )
    for report in terminalreporter.stats.get("skipped", []):
        terminalreporter.write_line(f"SKIP {report.longrepr[2].removeprefix('Skipped: ')}")
    terminalreporter.write_line(f"{passed} passed, {failed + errors} failed, {skipped} skipped")


@pytest.fixture
def make_runtime() -> Iterator[Callable[..., cofab.Runtime]]:
    made: list[cofab.Runtime] = []

    def make(**options: Any) -> cofab.Runtime:
        patience = {"connect_timeout": 60, "peer_timeout": 60} if EMULATED else {}
        made.append(cofab.Runtime(**patience | options))
        return made[-1]

    async def close_all() -> None:
        await asyncio.gather(*(runtime.close() for runtime in made))

    yield make
    asyncio.run(close_all())


@pytest.fixture
def rt(make_runtime: Callable[..., cofab.Runtime]) -> cofab.Runtime:
    return make_runtime()


@pytest.fixture
def far(make_runtime: Callable[..., cofab.Runtime]) -> cofab.Runtime:
    return make_runtime()


@pytest.fixture
def pair(rt: cofab.Runtime, far: cofab.Runtime) -> Pair:
    """A session of `rt`, and its other end in `far`."""
    return asyncio.run(connect(rt, far.listen(ANY_PORT)))
