"""C++ and CUDA handlers for XLA FFI, and the code that builds and loads them.

`register` is the one public name.
"""

from jax_dsa.ffi._build.libraries import LIBRARIES
from jax_dsa.ffi._build.load import load as load
from jax_dsa.ffi._build.load import load_variant as load_variant
from jax_dsa.ffi._build.load import register

TARGETS = tuple(dict.fromkeys(target for library in LIBRARIES for target in library.targets))

__all__ = ["register"]
