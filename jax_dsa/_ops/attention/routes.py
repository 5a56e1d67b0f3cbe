"""The routes of `sparse_mla` and `sparse_attention`, in the order in which they are tried."""

from jax_dsa._core.routes import Route, reference_route
from jax_dsa._core.targets import HOPPER, NVIDIA
from jax_dsa._ops.attention import backward, reference, windows_as_slots, windows_reference
from jax_dsa._ops.attention.signature import over_indices, over_windows
from jax_dsa.ffi.calls import attention as hopper
from jax_dsa.kernels import attention as triton

_FORWARD = [
    Route("triton", "triton", NVIDIA, triton.forward, triton.forward_refusal),
    reference_route(reference.attention),
]
_BACKWARD = [
    Route("triton", "triton", NVIDIA, backward.on_triton, triton.backward_refusal),
    reference_route(backward.on_reference),
]
_LATENT_FORWARD = [
    Route("hopper", "native", HOPPER, hopper.forward, hopper.forward_refusal),
    *_FORWARD,
]
_LATENT_BACKWARD = [
    Route("hopper", "native", HOPPER, backward.on_hopper, hopper.backward_refusal),
    *_BACKWARD,
]

_WINDOWS_FORWARD = [
    windows_as_slots.forward_on(_FORWARD[0]),
    reference_route(windows_reference.attention),
]
_WINDOWS_BACKWARD = [
    windows_as_slots.backward_on(_BACKWARD[0]),
    reference_route(windows_reference.backward),
]
_LATENT_WINDOWS_FORWARD = [windows_as_slots.forward_on(_LATENT_FORWARD[0]), *_WINDOWS_FORWARD]
_LATENT_WINDOWS_BACKWARD = [windows_as_slots.backward_on(_LATENT_BACKWARD[0]), *_WINDOWS_BACKWARD]

MLA, MLA_BACKWARD = over_indices("sparse_mla", _LATENT_FORWARD, _LATENT_BACKWARD)
GROUPED, GROUPED_BACKWARD = over_indices("sparse_attention", _FORWARD, _BACKWARD)
MLA_WINDOWS, MLA_WINDOWS_BACKWARD = over_windows(
    "sparse_mla (windows)", _LATENT_WINDOWS_FORWARD, _LATENT_WINDOWS_BACKWARD
)
GROUPED_WINDOWS, GROUPED_WINDOWS_BACKWARD = over_windows(
    "sparse_attention (windows)", _WINDOWS_FORWARD, _WINDOWS_BACKWARD
)
