"""The examples run as a user runs them."""

import subprocess
import sys
from pathlib import Path

import pytest


def output_of(example):
    script = Path(__file__).parent.parent / "examples" / example
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "expected", ["with the reference", pytest.param("with the GPU kernels", marks=pytest.mark.gpu)]
)
def test_the_quick_start(expected):
    assert expected in output_of("quickstart.py")


def test_two_pools_equal_one():
    assert "Two pools and one differ by" in output_of("two_pools.py")
