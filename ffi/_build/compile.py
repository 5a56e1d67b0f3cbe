"""Finds the compilers on this machine and runs them."""

import dataclasses
import functools
import hashlib
import importlib.util
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import jaxlib.version

from jax_dsa._core.errors import Unavailable
from jax_dsa.ffi._build.libraries import SOURCES, Library

logger = logging.getLogger("jax_dsa")

_COMMON_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "-shared")
_AHEAD_OF_TIME = "or build ahead of time with `python -m jax_dsa build` on a machine that has one"


@dataclasses.dataclass(frozen=True)
class Compiler:
    """A compiler's command, and a name for its release that is the same on every machine."""

    command: tuple[str, ...]
    release: str
    host: tuple[str, ...] = ()  # For nvcc, the command of the C++ compiler that it calls.


@dataclasses.dataclass(frozen=True)
class Build:
    """A library, and all that decides what it compiles to besides the compiler."""

    library: Library
    architectures: tuple[str, ...] = ()
    macros: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.library.name} for {self._chips(' and ')}"

    def _chips(self, separator: str) -> str:
        return separator.join(f"sm_{each}" for each in self.architectures) or "cpu"

    def flags(self) -> list[str]:
        flags = [*_COMMON_FLAGS, *(f"-D{macro}" for macro in self.macros)]
        if self.library.platform == "cpu":
            return [*flags, "-fPIC"]
        flags += ["-Xcompiler=-fPIC", "--cudart=static", "--expt-relaxed-constexpr"]
        return flags + [f"-gencode=arch=compute_{a},code=sm_{a}" for a in self.architectures]

    def key(self) -> str:
        """A name for the result. It holds no path, so that a build can move between machines."""
        settings = (
            self.flags(),
            sorted(self.library.targets.values()),
            jaxlib.version.__version__,
            sys.platform,
            platform.machine(),
        )
        digest = hashlib.sha256(repr(settings).encode())
        for source in self.library.sources():
            digest.update(hashlib.sha256(source.read_bytes()).digest())
        return f"{self.library.name}-{self._chips('+')}-{digest.hexdigest()[:16]}"


def find_compilers(platform: str) -> list[Compiler]:
    """The compilers for a platform, best first. Raises Unavailable if there is none."""
    host = _host_compiler()
    if host is None:
        raise Unavailable(
            "no C++ compiler was found: install g++ or clang++, point CXX at one, " + _AHEAD_OF_TIME
        )
    if platform == "cpu":
        return [host]
    compilers: dict[str, Compiler] = {}
    for nvcc in _nvcc_paths():
        if release := _nvcc_release(nvcc):
            compiler = Compiler((str(nvcc), *_runtime_flags(nvcc)), release, host.command)
            compilers.setdefault(str(nvcc.resolve()), compiler)
    if not compilers:
        raise Unavailable(
            "no nvcc was found: run `pip install 'jax[cuda13]'`, point CUDA_HOME at a CUDA "
            "toolkit, " + _AHEAD_OF_TIME
        )
    return list(compilers.values())


def compile_library(build: Build, compiler: Compiler, output: Path, *extra_flags: str) -> str:
    """Compiles a shared library, and returns what the compiler printed."""
    command = [*compiler.command, *build.flags(), *extra_flags]
    command += ["-I", str(SOURCES), "-isystem", jax.ffi.include_dir()]
    if compiler.host:
        command.append(f"-ccbin={_as_one_program(compiler.host, output.parent)}")
    if sys.platform == "linux":
        # With only its handlers visible, a library shares no state with any other in the process.
        symbols = "".join(f"{symbol}; " for symbol in build.library.targets.values())
        (output.parent / "exports.map").write_text(f"{{ global: {symbols}local: *; }};")
        for flag in ("--version-script=exports.map", "--gc-sections", "--strip-all"):
            command += ["-Xlinker", flag]
    command += [str(build.library.path), "-o", output.name]
    result = subprocess.run(
        command, cwd=output.parent, capture_output=True, text=True, errors="replace"
    )
    printed = result.stdout + result.stderr
    if result.returncode != 0:
        raise Unavailable(
            f"{shlex.join(compiler.command)} could not compile {build}. "
            "Point CXX at a C++17 compiler"
            + (" and CUDA_HOME at a CUDA 13 toolkit" if build.architectures else "")
            + f", {_AHEAD_OF_TIME}. It said:\n{printed[:4000]}"
        )
    return printed


def _host_compiler() -> Compiler | None:
    if chosen := os.environ.get("CXX", "").strip():
        if compiler := _cxx_compiler(chosen):
            return compiler
        _report_once(f"CXX={chosen!r} is not a C++ compiler that runs")
    return next(filter(None, map(_cxx_compiler, ("g++", "clang++", "c++"))), None)


def _cxx_compiler(text: str) -> Compiler | None:
    """`text` is a program, or a command such as "ccache g++"."""
    try:
        program, *arguments = [text] if shutil.which(text) else shlex.split(text)
    except ValueError:
        return None
    if not (path := shutil.which(os.path.expanduser(program))):
        return None
    command = (os.path.abspath(path), *arguments)
    version = re.match(r"\d+", _output_of(*command, "-dumpversion"))
    family = "clang" if "clang" in _output_of(*command, "--version") else "gcc"
    return Compiler(command, family + version[0]) if version else None


def _as_one_program(command: tuple[str, ...], folder: Path) -> Path:
    """nvcc takes a path for its host compiler, and no arguments with it."""
    if len(command) == 1:
        return Path(command[0])
    script = folder / "host-compiler"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    script.chmod(0o700)
    return script


def _nvcc_release(nvcc: Path) -> str | None:
    release = re.search(r"release (\d+\.\d+)", _output_of(str(nvcc), "--version"))
    return release and f"nvcc{release[1]}"


def _nvcc_paths() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        nvcc = Path(os.path.expanduser(home), "bin", "nvcc").absolute()
        if not _nvcc_release(nvcc):
            _report_once(f"CUDA_HOME={home!r} has no bin/nvcc that runs")
        yield nvcc
    if wheels := importlib.util.find_spec("nvidia"):
        for folder in wheels.submodule_search_locations or ():
            yield from sorted(Path(folder).absolute().glob("cu*/bin/nvcc"), reverse=True)
    if on_path := shutil.which("nvcc"):
        yield Path(on_path).absolute()
    yield Path("/usr/local/cuda/bin/nvcc")


def _runtime_flags(nvcc: Path) -> list[str]:
    """NVIDIA's wheels keep the runtime in lib/, where not every nvcc looks."""
    folder = nvcc.parent.parent / "lib"
    return [f"-L{folder}"] if (folder / "libcudart_static.a").exists() else []


@functools.cache
def _report_once(fault: str) -> None:
    logger.warning("jax_dsa: %s, so it is not used. Correct it or unset it.", fault)


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return ""
