"""The examples of examples/inference, which check their own results."""

import subprocess
import sys

import pytest
import torch
from support import ROOT


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("prefill_decode", "8 requests gave the same tokens as one process, and 4 were abandoned"),
        ("push_weights", "2 workers had the trainer's weights after each of 6 steps, and one was restarted"),
    ],
)
def test_an_example(example, expected):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    command = [sys.executable, ROOT / f"examples/inference/{example}.py", "--device", device]
    assert subprocess.check_output(command, text=True, timeout=230).splitlines()[-1] == expected
