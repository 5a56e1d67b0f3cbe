"""These programs are tiny and run once, so optimising them would take most of the tests' time."""

from functools import partial

import jax

_OPTIONS = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}

quick_jit = partial(jax.jit, compiler_options=_OPTIONS)
QUICK_XLA_FLAGS = " ".join(f"--{name}={str(value).lower()}" for name, value in _OPTIONS.items())
