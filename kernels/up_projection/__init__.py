"""The up-projection on Triton, and which calls that takes."""

from typing import Any

import jax

from jax_dsa.kernels.common.limits import unfit_vectors
from jax_dsa.kernels.common.toolchain import require_triton


def project(**call: Any) -> dict[str, jax.Array]:
    require_triton()
    from jax_dsa.kernels.up_projection import heads

    return heads.project(**call)


def refusal(*, x: jax.Array, **_: Any) -> str | None:
    """bfloat16 or float16."""
    return unfit_vectors("the heads' vectors", x)
