"""The code of the README, the docs page and the example."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from support import ROOT, blocks_of, built, line_from, process

pytestmark = pytest.mark.once


BLOCKS = blocks_of("docs/python.md")
README_TENSOR, README_CLIENT = blocks_of("README.md")


def test_the_readmes_tensor_passes_between_two_processes(tmp_path: Path) -> None:
    (tmp_path / "tensor.py").write_text(README_TENSOR)
    ended = subprocess.run([sys.executable, "tensor.py"], cwd=tmp_path, capture_output=True, text=True, timeout=50)
    assert (ended.returncode, ended.stdout) == (0, "1000000.0\n"), ended.stderr
    assert "Traceback" not in ended.stderr  # The sender's status is not the receiver's.


async def test_the_readmes_client_talks_to_the_cpp_echo_server() -> None:
    names: dict[str, Any] = {}
    exec(README_CLIENT, names)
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
