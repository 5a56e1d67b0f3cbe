"""The quick start runs as a user runs it."""

import subprocess
import sys
from pathlib import Path

import pytest

QUICK_START = Path(__file__).parent.parent / "examples/quickstart.py"


@pytest.mark.parametrize(
    "expected", ["with the reference", pytest.param("with the GPU kernels", marks=pytest.mark.gpu)]
)
def test_the_quick_start(expected):
    done = subprocess.run([sys.executable, QUICK_START], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout
