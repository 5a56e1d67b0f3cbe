"""What `jax.export` needs to know about our kernels."""

from jax.export import DisabledSafetyCheck

from jax_dsa.ffi import TARGETS

EXPORT_DISABLED_CHECKS = tuple(
    DisabledSafetyCheck.custom_call(target) for target in ("triton_kernel_call_ffi", *TARGETS)
)
"""Pass this as `disabled_checks` to `jax.export.export` to let an export hold our kernels."""
