"""The code of the docs page, the example, and what `help` shows."""

import asyncio
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from support import ROOT, blocks_of, built, line_from, process

import cofab
import cofab.sync

pytestmark = pytest.mark.once


BLOCKS = blocks_of("docs/python.md")


async def test_the_readmes_client_talks_to_the_cpp_echo_server() -> None:
    names: dict[str, Any] = {}
    exec(*blocks_of("README.md"), names)
    async with process(built("examples/echo"), "--listen", "127.0.0.1:0") as server:
        assert await names["ask"]((await line_from(server)).split()[-1]) == b"hello"


@pytest.mark.timeout(150)
@pytest.mark.parametrize("number", range(4))
def test_the_pages_code_runs(number: int, tmp_path: Path) -> None:
    assert len(BLOCKS) == 4
    if "distributed" in BLOCKS[number] and "COFAB_TEST_OWN_NETWORK" not in os.environ:
        pytest.skip("Dask needs a network of its own")
    (tmp_path / "block.py").write_text(BLOCKS[number])
    subprocess.run([sys.executable, "block.py"], cwd=tmp_path, check=True, timeout=140)


async def test_the_example_fills_pages_from_the_cpp_store() -> None:
    store = built("examples/services/page_store")
    metrics = ["--metrics", "127.0.0.1:0"] if b"--metrics" in subprocess.check_output([store, "serve", "-h"]) else []
    settings = ["--public", "--listen", "127.0.0.1:0", "--capacity", "8192", *metrics]
    async with process(store, "serve", *settings) as server:
        while not (line := await line_from(server)).startswith("listening"):
            assert line
        example = [sys.executable, ROOT / "examples/services/fill_pages.py", line.split()[-1], "--pages", "2048"]
        for deadline, expected in [("30000", "10240 pages filled and checked; 0 of 5"), ("0.2", "[1-5] of 5")]:
            command = [*example, "--rounds", "5", "--deadline-ms", deadline]
            assert re.search(expected, await asyncio.to_thread(subprocess.check_output, command, text=True))


def test_all_that_is_public_has_a_docstring() -> None:
    for name, kind in ((name, getattr(face, name)) for face in (cofab, cofab.sync) for name in face.__all__):
        assert kind.__doc__, name
        for member, value in inspect.getmembers(kind, lambda each: callable(each) or isinstance(each, property)):
            assert member.startswith("_") or value.__doc__, f"{name}.{member}"
