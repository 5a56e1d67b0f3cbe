"""The quantized KV cache of latent attention."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_dsa._core import checks
from jax_dsa._core.dims import Shape
from jax_dsa._formats.latent_formats import FORMATS, Format, decode, encode


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizedLatents:
    """Latents in a low-precision format that `sparse_mla` reads directly, as a pytree.

    It carries no gradient. Bytes that are all zero stand for zeros in every format.
    [Formats](formats.md#quantized-latents) says what the bytes hold.

    Attributes:
        values: uint8 `[..., V]`: each vector's codes, and then any channels that stay bfloat16.
        scales: uint8 `[..., S]`: the scales of its blocks of channels.
        format: `"v3.2"`, `"v3.2_no_rope"`, `"v4"`, `"v4.1"` or `"v4.1_fp4"`. It is static.
    """

    values: jax.Array
    scales: jax.Array
    format: str = field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        """The shape `[..., D]` of the vectors that this stands for."""
        return (*self.values.shape[:-1], format_named("format", self.format).channels)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Decodes the vectors that this stands for.

        Args:
            dtype: The float type of the result.

        Returns:
            `[..., D]`, computed in float32 and rounded once. It carries no gradient.

        Raises:
            TypeError: `values` or `scales` is not uint8.
            ValueError: Their shapes do not fit the format, or there is no such format.
        """
        x = checked_latents("QuantizedLatents", self, "D")
        return decode(x.values, x.scales, FORMATS[x.format]).astype(dtype)


jax.export.register_pytree_node_serialization(
    QuantizedLatents,
    serialized_name="jax_dsa.QuantizedLatents",
    serialize_auxdata=lambda static: static[0].encode(),
    deserialize_auxdata=lambda data: (bytes(data).decode(),),
)


def quantize_latents(
    x: ArrayLike, format: str, *, implementation: str | None = None
) -> QuantizedLatents:
    """Quantizes latents for a KV cache, by the rule of the model that the format is named after.

    Values round to nearest even and saturate, infinities included. NaN stays NaN, and in
    `"v4.1_fp4"` it turns its whole block into NaN.

    Args:
        x: `[..., D]`: float32, bfloat16 or float16, with any rotary channels last. `D` is 576 for
            `"v3.2"`, and 512 for the other formats.
        format: `"v3.2"` (656 bytes for each vector), `"v3.2_no_rope"` (528), `"v4"` (584), `"v4.1"`
            (528) or `"v4.1_fp4"` (288).
        implementation: `"xla"` or None.

    Returns:
        `QuantizedLatents` of the shape of `x`, which carry no gradient.

    Raises:
        TypeError: `x` has the wrong type or dtype.
        ValueError: `D` does not fit the format, or an option is wrong.
    """
    x = lax.stop_gradient(checks.array("x", x, checks.FLOATS, "D"))
    channels = format_named("format", format).channels
    checks.plain_jax(implementation)
    if x.shape[-1] != channels:
        raise ValueError(f"x must have shape [..., {channels}] for {format!r}, got {x.shape}")
    values, scales = encode(x, FORMATS[format])
    return QuantizedLatents(values, scales, format)


def rounded(x: jax.Array, format: str, rotary_dim: int) -> jax.Array:
    """What the format's rule makes of vectors of any width, in float32 and with no gradient.

    The last `rotary_dim` channels become bfloat16 if the format keeps a rotary part.
    """
    rule = format_named("format", format)
    rule = replace(rule, channels=x.shape[-1], rotary=rotary_dim if rule.rotary else 0)
    if (quantized := rule.channels - rule.rotary) % rule.block != 0:
        raise ValueError(
            f"{format!r} quantizes a multiple of {rule.block} channels, got {quantized}"
        )
    return decode(*encode(lax.stop_gradient(x), rule), rule)


def format_named(name: str, format: Any) -> Format:
    return FORMATS[checks.one_of(name, format, list(FORMATS))]


def checked_latents(name: str, x: QuantizedLatents, axes: str) -> QuantizedLatents:
    format = format_named(f"{name}.format", x.format)
    values = checks.array(f"{name}.values", x.values, [jnp.uint8], axes)
    scales = checks.array(f"{name}.scales", x.scales, [jnp.uint8])
    parts = ("values", values, format.value_bytes), ("scales", scales, format.scale_bytes)
    for part, array, width in parts:
        if array.shape != (expected := (*values.shape[:-1], width)):
            raise ValueError(
                f"{name}.{part} must have shape {expected} for {x.format!r}, got {array.shape}"
            )
    return QuantizedLatents(values, scales, x.format)
