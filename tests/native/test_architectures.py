"""Every CUDA library compiles for each of its architectures, with no spill and no stack."""

import re

import pytest

from jax_dsa.ffi._build.compile import Build, compile_library, find_compilers
from jax_dsa.ffi._build.libraries import LIBRARIES, Library

pytestmark = pytest.mark.architectures

BUILDS = [
    Build(library, (architecture,))
    for library in LIBRARIES
    for architecture in library.architectures
]
USAGE = re.compile(
    r"Function properties for (\S+)\s+"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)


def functions_using_local_memory(build, folder):
    compiler = find_compilers("cuda")[0]
    report = compile_library(build, compiler, folder / "library.so", "--resource-usage")
    usage = USAGE.findall(report)
    assert len(usage) == report.count("Function properties") > 0, report
    return {name: sizes for name, *sizes in usage if any(map(int, sizes))}


@pytest.mark.parametrize("build", BUILDS, ids=lambda b: f"{b.library.name}-{b.architectures[0]}")
def test_no_spill_or_stack(build, tmp_path):
    assert functions_using_local_memory(build, tmp_path) == {}


def test_stack_use_is_noticed(tmp_path):
    source = tmp_path / "stack.cu"
    source.write_text("""
        extern "C" __global__ void stacked(int* x) {
          int counts[512] = {};
          for (int i = 0; i < x[0]; ++i) ++counts[x[i]];
          x[0] = counts[x[1]];
        }
    """)
    build = Build(Library("stack", "cuda", str(source), {"stack": "stacked"}), ("90",))
    assert list(functions_using_local_memory(build, tmp_path)) == ["stacked"]
