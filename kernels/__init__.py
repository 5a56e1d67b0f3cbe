"""Triton kernels and their launchers. Importing this package does not import Triton."""

from jax_dsa.kernels.toolchain import require_triton as require_triton
