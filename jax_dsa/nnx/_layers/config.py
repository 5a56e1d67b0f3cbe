"""The sizes and choices that define a layer."""

from dataclasses import dataclass
from typing import Literal

from jax_dsa._core import checks
from jax_dsa._formats import fp4
from jax_dsa._ops.moe_gate.api import ACTIVATIONS, Activation, checked_groups
from jax_dsa.nnx._layers import fields
from jax_dsa.nnx._layers.rope import Rope


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """The configuration of an `Indexer`.

    Attributes:
        hidden_size: The width of the input, from which keys and head weights are made.
        q_rank: The width of the latent from which queries are made.
        heads: The number of query heads. They share one key.
        head_dim: The channels of a query or key.
        k: How many keys each query keeps.
        rope: The rotation of queries and keys.
        hadamard: Whether to spread outliers over the channels before quantizing.
        quantization: `"fp8"`, `"fp4"`, or None to score in the layer's dtype.
        compression: The tokens that one key stands for. Above 1, keys are pooled as in DeepSeek-V4.
        norm_epsilon: The epsilon of the keys' norm.

    Raises:
        TypeError: If a field has the wrong type.
        ValueError: If a size or `norm_epsilon` is not positive, or `quantization` is unknown. Also
            if `head_dim` is smaller than the channels that rotate, is no power of two with
            `hadamard`, or is no multiple of 32 with FP4.
    """

    hidden_size: int
    q_rank: int
    heads: int
    head_dim: int
    k: int
    rope: Rope
    hadamard: bool = True
    quantization: Literal["fp8", "fp4"] | None = "fp8"
    compression: int = 1
    norm_epsilon: float = 1e-6

    def __post_init__(self) -> None:
        fields.counts(self, "hidden_size", "q_rank", "heads", "head_dim", "k", "compression")
        fields.positive_numbers(self, "norm_epsilon")
        checks.one_of("quantization", self.quantization, ("fp8", "fp4", None))
        if (turning := fields.instance("rope", self.rope, Rope).channels) > self.head_dim:
            raise ValueError(f"head_dim must hold rope's {turning} channels, got {self.head_dim}")
        if checks.flag("hadamard", self.hadamard) and self.head_dim.bit_count() != 1:
            raise ValueError(f"head_dim must be a power of two for hadamard, got {self.head_dim}")
        if self.quantization == "fp4" and self.head_dim % fp4.BLOCK:
            raise ValueError(
                f"head_dim must be a multiple of {fp4.BLOCK} for FP4, got {self.head_dim}"
            )


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The configuration of `SparseAttention`, apart from its indexer.

    Attributes:
        hidden_size: The width of the input and the output.
        heads: The number of heads.
        q_rank: The width of the queries' latent.
        kv_rank: The width of the latent that keys and values are made from.
        nope_dim: The channels of a head's query and key that do not rotate.
        value_dim: The channels of a head's value.
        rope: The rotation of the other channels, whose number it gives.
        scale: The factor on the logits. The default is `(nope_dim + rope.channels) ** -0.5`.
        norm_epsilon: The epsilon of the latents' norms.

    Raises:
        TypeError: If a field has the wrong type.
        ValueError: If a size, `scale` or `norm_epsilon` is not positive and finite.
    """

    hidden_size: int
    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    value_dim: int
    rope: Rope
    scale: float | None = None
    norm_epsilon: float = 1e-6

    def __post_init__(self) -> None:
        fields.counts(self, "hidden_size", "heads", "q_rank", "kv_rank", "nope_dim", "value_dim")
        fields.instance("rope", self.rope, Rope)
        fields.positive_numbers(self, "norm_epsilon", *["scale"] * (self.scale is not None))


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """The configuration of a `Router`.

    Attributes:
        hidden_size: The width of the input.
        experts: The number of routed experts.
        k: How many experts each token gets.
        activation: What turns logits into scores: `"softmax"`, `"sigmoid"` or `"sqrt_softplus"`.
        scale: A factor on the weights, applied last.
        renormalize: Whether to divide a token's weights by their sum.
        num_groups: If given, the experts form this many groups of consecutive ones.
        top_groups: How many of those groups a token may choose from.
        hash_vocabulary: If given, a table with this many token ids chooses the experts.

    Raises:
        TypeError: If a field has the wrong type.
        ValueError: If a size or `scale` is not positive, `activation` is unknown, `k` exceeds
            `experts`, or the groups do not divide the experts or leave fewer than `k` to choose.
    """

    hidden_size: int
    experts: int
    k: int
    activation: Activation = "sqrt_softplus"
    scale: float = 1.0
    renormalize: bool = True
    num_groups: int | None = None
    top_groups: int | None = None
    hash_vocabulary: int | None = None

    def __post_init__(self) -> None:
        optional = ("num_groups", "top_groups", "hash_vocabulary")
        given = [name for name in optional if getattr(self, name) is not None]
        fields.counts(self, "hidden_size", "experts", "k", *given)
        fields.positive_numbers(self, "scale")
        checks.one_of("activation", self.activation, ACTIVATIONS)
        checks.flag("renormalize", self.renormalize)
        if self.k > self.experts:
            raise ValueError(f"k must be at most the {self.experts} experts, got {self.k}")
        checked_groups(self.num_groups, self.top_groups, self.experts, self.k)


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """The parts of one layer of a model, with None for those that it lacks.

    Attributes:
        attention: The config of its `SparseAttention`. It is None in DeepSeek-V4.
        indexer: The config of its `Indexer`. It is None if the layer selects no keys itself.
        router: The config of its `Router`. It is None if the layer has no experts.
    """

    attention: AttentionConfig | None
    indexer: IndexerConfig | None
    router: RouterConfig | None
