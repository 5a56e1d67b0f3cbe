"""The examples run as a user runs them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility.compiling import QUICK_XLA_FLAGS


def output_of(example, *arguments):
    script = Path(__file__).parent.parent / "examples" / example
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_quick_start():
    assert "with the reference" in output_of("quickstart.py")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], "with the native"), (["--implementation", "triton"], "with the Triton kernels")],
)
def test_the_quick_start_on_a_gpu(arguments, expected):
    assert expected in output_of("quickstart.py", *arguments)


def test_two_pools_equal_one():
    assert "Two pools and one differ by" in output_of("two_pools.py")


def test_speculative_decoding_equals_a_clean_prefill(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", QUICK_XLA_FLAGS)
    assert "rejected drafts, decode and prefill differ by" in output_of("speculative_decoding.py")
