"""The cache of compiled libraries.

A file is named KEY-COMPILER-CHECKSUM.so. It lands by an atomic rename, and is checked against
its name before use, since loading a truncated library kills the process.
"""

import contextlib
import ctypes
import hashlib
import logging
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from jax_dsa._core.errors import Unavailable
from jax_dsa.ffi._build.compile import Build, Compiler, compile_library, find_compilers

logger = logging.getLogger("jax_dsa")

# Every traced call asks for its library again, and a failing compile is slow to repeat.
_failures: dict[tuple[str, Compiler], str] = {}


def cache_dir() -> Path:
    if folder := os.environ.get("JAX_DSA_CACHE_DIR"):
        return Path(os.path.expanduser(folder)).absolute()
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "jax_dsa").absolute()


def open_library(build: Build) -> ctypes.CDLL:
    """Loads a build from the cache, compiling it first if need be."""
    key = build.key()
    try:
        compilers = find_compilers(build.library.platform)
    except Unavailable as error:
        if library := _open_cached(key):
            return library
        raise Unavailable(f"{build} is not in {cache_dir()}, and {error}") from None

    if library := _open_cached(key, compilers):
        return library
    with _lock(key) as writable:
        # Another process may have finished meanwhile. A read-only cache would never keep a
        # rebuild, so there any compiler's build is better.
        if library := _open_cached(key, compilers if writable else None):
            return library
        try:
            return _compile_and_open(build, key, compilers)
        except Unavailable:
            if library := _open_cached(key):
                return library
            raise


def build_into_cache(build: Build) -> Path:
    """Like open_library, but a build that is not left in the cache is an error."""
    open_library(build)
    for path in _intact_files(build.key()):
        return path
    raise Unavailable(f"cannot write to {cache_dir()}: set JAX_DSA_CACHE_DIR to a writable folder")


def _compile_and_open(build: Build, key: str, compilers: Sequence[Compiler]) -> ctypes.CDLL:
    for compiler in compilers:
        if (key, compiler) in _failures:
            continue
        logger.warning(
            "jax_dsa: compiling %s with %s, into %s", build, compiler.release, cache_dir()
        )
        try:
            with tempfile.TemporaryDirectory(prefix="jax_dsa-") as folder:
                output = Path(folder, f"{key}.so")
                compile_library(build, compiler, output)
                return ctypes.CDLL(str(_store(output, key, compiler)))
        except Unavailable as error:
            _failures[key, compiler] = str(error)
        except OSError as error:
            _failures[key, compiler] = (
                f"could not build and load {build} ({error}): set TMPDIR and JAX_DSA_CACHE_DIR "
                "to writable folders from which programs may run"
            )
        logger.warning("jax_dsa: %s", _failures[key, compiler])  # The next one may hide it.
    raise Unavailable("\n".join(_failures[key, compiler] for compiler in compilers))


def _store(output: Path, key: str, compiler: Compiler) -> Path:
    """Copies a new library into the cache, and returns the copy to load."""
    content = output.read_bytes()
    path = cache_dir() / f"{key}-{compiler.release}-{_checksum(content)}.so"
    partial = cache_dir() / f"{key}.{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        logger.warning(
            "jax_dsa: cannot write to %s (%s), so every process will compile again. "
            "Set JAX_DSA_CACHE_DIR to a writable folder.",
            cache_dir(),
            error.strerror,
        )
        return output
    return path


def _open_cached(key: str, compilers: Sequence[Compiler] | None = None) -> ctypes.CDLL | None:
    """Loads a build that one of these compilers made, or by default any compiler."""
    for release in ["*"] if compilers is None else [each.release for each in compilers]:
        for path in _intact_files(key, release):
            # A build from another machine may need a newer C library than this one has.
            with contextlib.suppress(OSError):
                return ctypes.CDLL(str(path))
    return None


def _intact_files(key: str, release: str = "*") -> Iterator[Path]:
    paths = []
    with contextlib.suppress(OSError):
        paths = sorted(cache_dir().glob(f"{key}-{release}-*.so"), reverse=True)
    for path in paths:
        with contextlib.suppress(OSError):
            if path.stem.endswith(_checksum(path.read_bytes())):
                yield path


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@contextlib.contextmanager
def _lock(key: str) -> Iterator[bool]:
    """Lets one process build at a time, and yields whether the cache is writable.

    The system frees the lock of a killed process. The lock only saves work: where the file
    system has none, the atomic rename still keeps the cache whole.
    """
    with contextlib.ExitStack() as stack:
        writable = False
        with contextlib.suppress(OSError, ImportError):
            cache_dir().mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(cache_dir() / f"{key}.lock", "a"))
            writable = True
            import fcntl  # Windows has none, and must still import this module.

            fcntl.flock(file, fcntl.LOCK_EX)
        yield writable
