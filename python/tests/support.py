"""What the tests have in common."""

import asyncio
import os
import re
import subprocess
import sys
import textwrap
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import cofab

HOST = os.environ.get("COFAB_TEST_HOST", "127.0.0.1")
ANY_PORT = f"{HOST}:0"
EMULATED = "COFAB_TEST_EMULATED" in os.environ
ROOT = Path(__file__).resolve().parents[2]
MIB = 1 << 20

Pair = tuple[cofab.Session, cofab.Session]
MakeRuntime = Callable[..., cofab.Runtime]


def expected_provider() -> str:
    return os.environ.get("COFAB_PROVIDER") or "shm"


def built(path: str) -> Path:
    if "COFAB_TEST_BUILD" not in os.environ:
        pytest.skip("the C++ programs are known only to ./dev python")
    return Path(os.environ["COFAB_TEST_BUILD"]) / path


async def connect(runtime: cofab.Runtime, listener: cofab.Listener) -> Pair:
    return await runtime.connect(listener.address), await listener.accept()


def make_meshes(make_runtime: MakeRuntime, count: int) -> list[cofab.Mesh]:
    runtimes = [make_runtime() for _ in range(count)]
    listeners = [runtime.listen(ANY_PORT) for runtime in runtimes]
    addresses = [listener.address for listener in listeners]
    return [cofab.Mesh(runtimes[rank], rank, addresses, listener=listeners[rank]) for rank in range(count)]


def blocks_of(page: str) -> list[str]:
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def pattern(size: int) -> np.ndarray:
    return np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8).copy()


async def until(holds: Callable[[], object]) -> None:
    """For what has no event to wait on. The test's own time limit bounds it."""
    while not holds():
        await asyncio.sleep(0.001)


async def started(work: Awaitable[Any]) -> asyncio.Future[Any]:
    """A task that has run up to its first wait."""
    task = asyncio.ensure_future(work)
    await asyncio.sleep(0)
    return task


async def cancel_repeatedly(task: asyncio.Future[Any]) -> None:
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()


def can_resize(data: bytearray) -> bool:
    try:
        data.append(0)
    except BufferError:
        return False
    data.pop()
    return True


def python_command(code: str, *arguments: str) -> list[str]:
    prelude = f"import asyncio, os, signal, sys, time\nimport cofab\nANY_PORT = {ANY_PORT!r}\n"
    return [sys.executable, "-X", "faulthandler", "-c", prelude + textwrap.dedent(code), *arguments]


def run_python(code: str, *arguments: str) -> str:
    """What a script prints. It must end well, and write nothing to standard error."""
    done = subprocess.run(python_command(code, *arguments), capture_output=True, text=True, timeout=50, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@asynccontextmanager
async def process(*command: str | Path, **options: Any) -> AsyncIterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as child:
        try:
            yield child
        finally:
            with suppress(ProcessLookupError):
                child.kill()


async def line_from(child: subprocess.Popen[str]) -> str:
    assert child.stdout
    return (await asyncio.to_thread(child.stdout.readline)).strip()


def native_threads() -> list[Path]:
    def is_ours(task: Path) -> bool:
        try:
            return (task / "comm").read_text() == "cofab\n"
        except OSError:
            return False

    return list(filter(is_ours, Path("/proc/self/task").iterdir()))


def native_sleeps() -> int:
    """How often the runtimes' native threads have gone to sleep."""
    lines = (line for task in native_threads() for line in (task / "status").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt"))


def native_cpu_seconds() -> float:
    """What the runtimes' native threads have used. A thread's clock is numbered after the thread."""
    return sum(time.clock_gettime(~int(task.name) << 3 | 6) for task in native_threads())
