"""Building, caching and registering native libraries, mostly on a toy that compiles at once."""

import contextlib
import ctypes
import dataclasses
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib.version
import pytest

from jax_dsa import __main__ as command_line
from jax_dsa import ffi
from jax_dsa._core.errors import Unavailable, Unsupported
from jax_dsa.ffi._build import cache, compile, load
from jax_dsa.ffi._build.cache import build_into_cache, open_library
from jax_dsa.ffi._build.compile import Build, find_compilers
from jax_dsa.ffi._build.libraries import Library, find_library

CXX = shutil.which("c++")
pytestmark = pytest.mark.skipif(CXX is None, reason="needs a C++ compiler")

OPEN_TOY = """
import sys
from jax_dsa.ffi._build.cache import open_library
from jax_dsa.ffi._build.compile import Build
from jax_dsa.ffi._build.libraries import Library
print(open_library(Build(Library("toy", "cpu", sys.argv[1], {"toy": "Answer"}))).Answer())
"""


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def python(*arguments, **options):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **options.pop("env", {})}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


def output_of(process):
    printed, _ = process.communicate(timeout=240)
    assert process.returncode == 0
    return printed.strip()


class Toy:
    """A one-function library with its own cache, and a compiler that counts its runs."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        self.source = folder / "toy.cc"
        self.source.write_text('#include "a.h"\nextern "C" int Answer() { return ANSWER; }\n')
        (folder / "a.h").write_text('#include "b.h"\n')
        (folder / "b.h").write_text("#ifndef ANSWER\n#define ANSWER 42\n#endif\n")
        self.build = Build(Library("toy", "cpu", str(self.source), {"toy": "Answer"}))
        self.set_compiler()

    def set_compiler(self, before_compiling=":", version=7):
        script(
            self.folder / "cxx",
            f"case $1 in -dumpversion|--version) echo {version}; exit;; esac\n"
            f'echo >> "{self.folder}/runs"\n{before_compiling}\nexec {CXX} "$@"',
        )

    @property
    def compiles(self):
        runs = self.folder / "runs"
        return len(runs.read_text()) if runs.exists() else 0

    def answer(self):
        return open_library(self.build).Answer()

    def start(self, **options):
        return python("-c", OPEN_TOY, self.source, **options)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "a [b]").mkdir()  # Neither a shell nor a glob may read the path.
    toy = Toy(tmp_path / "a [b]")
    monkeypatch.setenv("JAX_DSA_CACHE_DIR", str(toy.cache))
    monkeypatch.setenv("CXX", str(toy.folder / "cxx"))
    return toy


def remove_compilers(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")


def test_compiles_once_and_says_so(toy, caplog):
    assert (toy.answer(), toy.answer(), toy.compiles) == (42, 42, 1)
    assert caplog.text.count("compiling toy for cpu") == 1


def test_key_follows_what_is_included_and_nothing_else(toy, tmp_path, monkeypatch):
    key = toy.build.key()
    (toy.folder / "unrelated.h").write_text("// new")
    assert toy.build.key() == Toy(tmp_path).build.key() == key
    (toy.folder / "b.h").write_text("#define ANSWER 43\n")
    assert toy.answer() == 43
    keys = {key, toy.build.key(), dataclasses.replace(toy.build, macros=("X=1",)).key()}
    monkeypatch.setattr(jaxlib.version, "__version__", "0.0.1")
    assert len(keys | {toy.build.key()}) == 4


def test_new_compiler_rebuilds(toy):
    toy.answer()
    toy.set_compiler(version=8)
    assert (toy.answer(), toy.compiles) == (42, 2)


def test_macros_make_a_separate_library(toy):
    variant = open_library(dataclasses.replace(toy.build, macros=("ANSWER=7",)))
    assert (variant.Answer(), toy.answer()) == (7, 42)


def test_eight_processes_share_one_compile(toy):
    toy.set_compiler("sleep 3")
    processes = [toy.start() for _ in range(8)]
    assert [output_of(process) for process in processes] == ["42"] * 8
    assert toy.compiles == 1


def test_killed_build_blocks_nobody(toy):
    toy.set_compiler("sleep 600")
    process = toy.start(start_new_session=True, env={"TMPDIR": str(toy.folder)})
    try:
        while not toy.compiles:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()  # Its compiler lives on, and must not be holding the lock.
        process.communicate()
        toy.set_compiler()
        assert output_of(toy.start()) == "42"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:4200], lambda b: b[:4096] + bytes(len(b) - 4096)]
)
def test_corrupt_file_is_rebuilt(toy, damage):
    output_of(toy.start())
    (path,) = toy.cache.glob("*.so")
    path.write_bytes(damage(path.read_bytes()))
    assert (toy.answer(), toy.answer(), toy.compiles) == (42, 42, 2)


def test_unwritable_cache_still_loads(toy, caplog):
    toy.cache.write_text("A file in the folder's place stops even root.")
    assert toy.answer() == 42
    assert "JAX_DSA_CACHE_DIR" in caplog.text
    with pytest.raises(Unavailable, match=r"cannot write.*JAX_DSA_CACHE_DIR"):
        build_into_cache(toy.build)


def test_read_only_cache_serves_another_compilers_build(toy):
    toy.answer()
    toy.set_compiler(version=8)
    (lock,) = toy.cache.glob("*.lock")
    lock.unlink()
    lock.mkdir()  # Permissions would not stop root from opening it.
    assert (toy.answer(), toy.compiles) == (42, 1)


def test_moved_cache_needs_no_compiler(toy, tmp_path, monkeypatch):
    build_into_cache(toy.build)
    remove_compilers(monkeypatch)
    monkeypatch.setenv("JAX_DSA_CACHE_DIR", str(tmp_path / "image"))
    with pytest.raises(Unavailable, match=r"install g\+\+.*python -m jax_dsa build"):
        toy.answer()
    toy.cache.rename(tmp_path / "image")
    assert toy.answer() == 42


def test_failed_compile_is_reported_and_not_repeated(toy):
    toy.source.write_text("#error the reason\n")
    for _ in range(2):
        with pytest.raises(Unavailable, match=r"(?s)could not compile toy.*CXX.*the reason"):
            toy.answer()
    assert toy.compiles == 1


def test_nvcc_is_sought_in_cuda_home_then_wheels_then_path(toy, tmp_path, monkeypatch):
    for folder, release in [("home", "12.9"), ("site/nvidia/cu13", "13.5"), ("system", "13.1")]:
        script(tmp_path / folder / "bin/nvcc", f"echo 'Cuda tools, release {release}, V0'")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "system/bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    releases = [compiler.release for compiler in find_compilers("cuda")]
    assert releases[:3] == ["nvcc12.9", "nvcc13.5", "nvcc13.1"]


def test_cxx_may_be_a_command(toy, monkeypatch):
    launcher = script(toy.folder / "launcher", f'echo "$1" >> "{toy.folder}/launched"; exec "$@"')
    monkeypatch.setenv("CXX", shlex.join([str(launcher), CXX, "-DANSWER=7"]))
    assert toy.answer() == 7
    assert set((toy.folder / "launched").read_text().split()) == {CXX}


def test_nvcc_calls_the_whole_of_cxx(toy, monkeypatch):
    monkeypatch.setenv("CXX", f"env {CXX} -DANSWER=7")
    try:
        compiler = find_compilers("cuda")[0]
    except Unavailable:
        pytest.skip("needs nvcc")
    source, output = toy.folder.parent / "toy.cu", toy.folder.parent / "toy.so"
    source.write_text('extern "C" int Answer() { return ANSWER; }')
    build = Build(Library("toy", "cuda", str(source), {"toy": "Answer"}), ("90",))
    compile.compile_library(build, compiler, output)
    assert ctypes.CDLL(output).Answer() == 7


@pytest.mark.parametrize("value", ["/absent/g++", "absent g++", "g++ 'open", "false"])
def test_a_cxx_that_does_not_run_is_reported_once(toy, monkeypatch, caplog, value):
    monkeypatch.setenv("CXX", value)
    assert (toy.answer(), toy.answer()) == (42, 42)
    assert caplog.text.count(f"CXX={value!r} is not a C++ compiler") == 1


def test_a_cuda_home_with_no_nvcc_is_reported(toy, monkeypatch, caplog):
    script(toy.folder / "bin/nvcc", "echo 'Cuda tools, release 13.1, V0'")
    monkeypatch.setenv("PATH", str(toy.folder / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(toy.folder / "bin"))  # A common slip.
    assert "nvcc13.1" in [compiler.release for compiler in find_compilers("cuda")]
    assert re.search(r"CUDA_HOME=.*bin' has no bin/nvcc", caplog.text)


def test_missing_nvcc_names_the_cure(toy, monkeypatch):
    monkeypatch.setattr(compile, "_nvcc_paths", lambda: [toy.folder / "absent"])
    with pytest.raises(Unavailable, match=r"jax\[cuda13\]"):
        find_compilers("cuda")


def test_next_compiler_is_tried_when_one_fails(toy, monkeypatch, caplog):
    broken = compile.Compiler((str(script(toy.folder / "broken", "exit 1")),), "old1")
    compilers = [broken, *find_compilers("cpu")]
    monkeypatch.setattr(cache, "find_compilers", lambda platform: compilers)
    assert toy.answer() == 42
    assert re.search("broken.* could not compile toy", caplog.text)


def test_architecture_for_each_gpu():
    top_k = find_library("top_k", "cuda")
    for gpu, architecture in {80: "80", 86: "80", 89: "89", 90: "90", 103: "103"}.items():
        assert top_k.architectures_for([gpu]) == (architecture,)
    assert top_k.architectures_for([80, 86, 90]) == ("80", "90")
    one_chip = dataclasses.replace(top_k, architectures=("90a", "100a"))
    assert one_chip.architectures_for([90]) == ("90a",)
    for library, gpu in [(top_k, 75), (top_k, 110), (one_chip, 89), (one_chip, 103)]:
        with pytest.raises(Unsupported, match=f"the GPU is sm_{gpu}"):
            library.architectures_for([gpu])


def test_cuda_builds_nothing_without_a_gpu_that_it_covers(toy, monkeypatch):
    monkeypatch.setattr(load, "_registered", set())
    monkeypatch.setattr(load, "local_capabilities", set)
    ffi.load("top_k", "cuda")
    with pytest.raises(Unavailable, match="no NVIDIA GPU"):
        ffi.register("cuda")
    monkeypatch.setattr(load, "local_capabilities", lambda: {75})
    with pytest.raises(Unsupported, match="sm_75"):
        ffi.load("top_k", "cuda")
    ffi.register("cuda")
    assert not toy.cache.exists()


def test_unknown_platform():
    with pytest.raises(ValueError, match="platform must be 'cpu', 'cuda' or None, got 'tpu'"):
        ffi.register("tpu")
    with pytest.raises(Unsupported, match="'tpu'"):
        ffi.load("top_k", "tpu")


def test_threads_register_once(toy, monkeypatch):
    registered = []
    monkeypatch.setattr(load, "_registered", set())
    monkeypatch.setattr(load, "find_library", lambda *_: toy.build.library)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda n, *_, **__: registered.append(n))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: ffi.load("toy", "cpu"), range(8)))
    assert ffi.load_variant("toy", "cpu", "ANSWER=7") == {"toy": registered[1]}
    assert (registered[0], len(set(registered)), len(registered)) == ("toy", 2, 2)


def test_import_builds_nothing_and_starts_no_backend(toy):
    output_of(python("-c", "import jax_dsa.ffi", env={"JAX_PLATFORMS": "fails_if_started"}))
    assert not toy.cache.exists()


def test_image_with_no_compiler_runs_an_export(tmp_path):
    from jax_dsa.ffi.calls.top_k import top_k

    def select(scores):
        absent = {"starts": None, "ends": None, "offsets": None}
        options = {"k": 2, "order": "score", "index_dtype": jnp.int32}
        return top_k(scores=scores, **absent, **options, wanted=frozenset({"indices"}))["indices"]

    waived = [jax.export.DisabledSafetyCheck.custom_call(target) for target in ffi.TARGETS]
    export = jax.export.export(jax.jit(select), platforms=["cpu"], disabled_checks=waived)
    scores = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 1, n"), jnp.float32)
    (tmp_path / "export").write_bytes(export(scores).serialize())
    image = {"JAX_DSA_CACHE_DIR": str(tmp_path / "cache")}
    assert "top_k for cpu" in output_of(python("-m", "jax_dsa", "build", env=image))

    image |= {"PATH": "", "CXX": ""}
    serve = (
        "import sys, jax, jax_dsa.ffi; jax_dsa.ffi.register();"
        "f = jax.export.deserialize(bytearray(open(sys.argv[1], 'rb').read()));"
        "print(f.call(jax.numpy.array([[[3., 1., 2.]]])))"
    )
    assert output_of(python("-c", serve, tmp_path / "export", env=image)) == "[[[0 2]]]"
    info = output_of(python("-m", "jax_dsa", "info", env=image))
    assert "native top_k on cpu: works" in info
    assert "native top_k on cuda: does not work: JAX sees no NVIDIA GPU" in info


def test_build_command_compiles_each_architecture_alone(monkeypatch):
    builds = []
    monkeypatch.setattr(command_line, "build_into_cache", builds.append)
    command_line.main(["build", "--arch", "86", "sm_90", "--arch", "10.0"])
    top_k = [build.architectures for build in builds if build.library.name == "top_k"]
    assert top_k == [(), ("80",), ("90",), ("100",)]
    with pytest.raises(SystemExit, match="sm_75"):
        command_line.main(["build", "--arch", "75"])
