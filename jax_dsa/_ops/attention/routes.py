"""The routes of `sparse_mla` and `sparse_attention`, in the order in which they are tried."""

from dataclasses import replace

from jax_dsa._core.routes import Route, reference_route
from jax_dsa._core.targets import HOPPER, NVIDIA
from jax_dsa._ops.attention import backward, reference, windows_reference
from jax_dsa._ops.attention.backward import from_head_terms, from_shifts
from jax_dsa._ops.attention.signature import over_indices, over_windows
from jax_dsa._ops.attention.windows_as_slots import backward_as_slots, forward_as_slots
from jax_dsa.ffi.calls import attention as hopper
from jax_dsa.ffi.calls import attention_unions as hopper_unions
from jax_dsa.ffi.calls import grouped, key_sets
from jax_dsa.kernels import attention as triton
from jax_dsa.kernels.attention import sharing

_HOPPER_UNIONS = Route(
    "hopper_unions", "native", HOPPER, hopper_unions.forward, hopper_unions.refusal
)
_HOPPER = Route("hopper", "native", HOPPER, hopper.forward, hopper.refusal)
_HOPPER_WINDOWS = Route("hopper", "native", HOPPER, key_sets.windows, key_sets.windows_refusal)
_GROUPED_UNIONS = Route("hopper_unions", "native", HOPPER, grouped.forward, grouped.unions_refusal)
_GROUPED_TILES = Route("hopper_tiles", "native", HOPPER, grouped.forward, grouped.windows_refusal)
_UNIONS = Route("triton_unions", "triton", NVIDIA, sharing.unions, sharing.unions_refusal)
_TILES = Route("triton_tiles", "triton", NVIDIA, sharing.windows, sharing.windows_refusal)
_TRITON = Route("triton", "triton", NVIDIA, triton.forward, triton.forward_refusal)
_REFERENCE = reference_route(reference.attention)
_WINDOWS_REFERENCE = reference_route(windows_reference.attention)

_D_HOPPER_UNIONS = Route(
    "hopper_unions",
    "native",
    HOPPER,
    from_head_terms(hopper_unions.backward),
    hopper_unions.refusal,
)
_D_HOPPER = Route("hopper", "native", HOPPER, from_head_terms(hopper.backward), hopper.refusal)
_D_GROUPED_UNIONS = replace(_GROUPED_UNIONS, run=from_shifts(grouped.backward))
_D_GROUPED_TILES = replace(
    _GROUPED_TILES, run=from_shifts(grouped.backward), refusal=grouped.windows_backward_refusal
)
_D_UNIONS = Route(
    "triton_unions",
    "triton",
    NVIDIA,
    from_shifts(sharing.unions_backward),
    sharing.unions_backward_refusal,
)
_D_TILES = Route(
    "triton_tiles",
    "triton",
    NVIDIA,
    from_shifts(sharing.windows_backward),
    sharing.windows_refusal,
)
_D_TRITON = Route(
    "triton", "triton", NVIDIA, from_head_terms(backward.on_triton), triton.backward_refusal
)
_D_REFERENCE = reference_route(from_head_terms(backward.on_reference))
_D_WINDOWS_REFERENCE = reference_route(windows_reference.backward)

MLA, MLA_BACKWARD = over_indices(
    "sparse_mla",
    forward=[_HOPPER_UNIONS, _HOPPER, _TRITON, _REFERENCE],
    backward=[_D_HOPPER_UNIONS, _D_HOPPER, _D_TRITON, _D_REFERENCE],
)
MLA_WINDOWS, MLA_WINDOWS_BACKWARD = over_windows(
    "sparse_mla (windows)",
    forward=[_HOPPER_WINDOWS, forward_as_slots(_TRITON), _WINDOWS_REFERENCE],
    backward=[backward_as_slots(_D_HOPPER), backward_as_slots(_D_TRITON), _D_WINDOWS_REFERENCE],
)
GROUPED, GROUPED_BACKWARD = over_indices(
    "sparse_attention",
    forward=[_GROUPED_UNIONS, _UNIONS, _TRITON, _REFERENCE],
    backward=[_D_GROUPED_UNIONS, _D_UNIONS, _D_TRITON, _D_REFERENCE],
)
GROUPED_WINDOWS, GROUPED_WINDOWS_BACKWARD = over_windows(
    "sparse_attention (windows)",
    forward=[_GROUPED_TILES, _TILES, forward_as_slots(_TRITON), _WINDOWS_REFERENCE],
    backward=[_D_GROUPED_TILES, _D_TILES, backward_as_slots(_D_TRITON), _D_WINDOWS_REFERENCE],
)
