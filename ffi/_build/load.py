"""Registers the libraries' handlers with XLA."""

import threading

import jax

from jax_dsa._core.errors import Unavailable, Unsupported
from jax_dsa._core.gpu import local_capabilities
from jax_dsa.ffi._build.cache import open_library
from jax_dsa.ffi._build.compile import Build
from jax_dsa.ffi._build.libraries import LIBRARIES, Library, find_library

NO_GPU = "JAX sees no NVIDIA GPU: it needs one, its driver, and `pip install 'jax[cuda13]'`"

_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}

_registering = threading.Lock()
_registered: set[tuple[str, str, tuple[str, ...]]] = set()


def register(platform: str | None = None) -> None:
    """Registers the native handlers, for a process that only loads an exported function.

    Lowering a call does this by itself. Libraries that are not in the cache are compiled.

    Args:
        platform: "cpu" or "cuda". By default, the CPU and any NVIDIA GPU that JAX sees.

    Raises:
        ValueError: `platform` is another name.
        RuntimeError: A library is neither cached nor can be compiled, or `platform` is "cuda" and
            JAX sees no GPU.
    """
    if platform not in (None, *_XLA_PLATFORMS):
        raise ValueError(f"platform must be 'cpu', 'cuda' or None, got {platform!r}")
    if platform == "cuda" and not local_capabilities():
        raise Unavailable(NO_GPU)
    for library in LIBRARIES:
        if platform in (None, library.platform):
            try:
                load(library.name, library.platform)
            except Unsupported:
                continue  # It is for other GPUs than this one.


def load(name: str, platform: str) -> None:
    """Builds a library if need be and registers its targets, once per process.

    With no GPU, "cuda" does nothing: the call is then being exported, and needs no handler.

    Raises:
        Unavailable: There is no cached build, and no compiler that can make one.
        Unsupported: The library does not cover the platform, or the GPU that is present.
    """
    _load(find_library(name, platform), ())


def load_variant(name: str, platform: str, *macros: str) -> dict[str, str]:
    """Loads a library compiled with macros ("NAME=VALUE"), for tests.

    XLA holds one handler per name, so this returns the variant's own name for each target.
    """
    library = find_library(name, platform)
    _load(library, macros)
    return {target: _variant_name(target, macros) for target in library.targets}


def _load(library: Library, macros: tuple[str, ...]) -> None:
    entry = (library.name, library.platform, macros)
    if entry in _registered:
        return
    architectures: tuple[str, ...] = ()
    if library.platform == "cuda":
        architectures = library.architectures_for(local_capabilities())
        if not architectures:
            return
    with _registering:
        if entry in _registered:
            return
        handlers = open_library(Build(library, architectures, macros))
        for target, symbol in library.targets.items():
            jax.ffi.register_ffi_target(
                _variant_name(target, macros),
                jax.ffi.pycapsule(getattr(handlers, symbol)),
                platform=_XLA_PLATFORMS[library.platform],
            )
        _registered.add(entry)


def _variant_name(target: str, macros: tuple[str, ...]) -> str:
    return "__".join((target, *macros))
