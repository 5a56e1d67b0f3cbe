"""The sizes and choices that define a layer."""

from dataclasses import dataclass, field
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
        key_source: What the keys are made from: the layer's `"input"` or, in DeepSeek-V4.1, its
            attention's `"entries"`. With `"shared"`, they are an earlier layer's.
        candidate_blocks: If given, the indexer also picks this many blocks of keys for each query,
            as the candidates of later layers.
        candidate_block_size: The keys in such a block.
        uses_candidates: Whether it chooses only among an earlier layer's candidates.

    Raises:
        TypeError: If a field has the wrong type.
        ValueError: If a size or `norm_epsilon` is not positive, or a choice is unknown. Also
            if `head_dim` is smaller than the channels that rotate, is no power of two with
            `hadamard`, or is no multiple of 32 with FP4, and if the indexer would both pick
            candidates and use them.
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
    key_source: Literal["input", "entries", "shared"] = "input"
    candidate_blocks: int | None = None
    candidate_block_size: int = 8
    uses_candidates: bool = False

    def __post_init__(self) -> None:
        fields.counts(self, "hidden_size", "q_rank", "heads", "head_dim", "k", "compression")
        fields.positive_numbers(self, "norm_epsilon")
        checks.one_of("quantization", self.quantization, ("fp8", "fp4", None))
        _check_rope(self.rope, self.head_dim)
        if checks.flag("hadamard", self.hadamard) and self.head_dim.bit_count() != 1:
            raise ValueError(f"head_dim must be a power of two for hadamard, got {self.head_dim}")
        if self.quantization == "fp4" and self.head_dim % fp4.BLOCK:
            raise ValueError(
                f"head_dim must be a multiple of {fp4.BLOCK} for FP4, got {self.head_dim}"
            )
        checks.one_of("key_source", self.key_source, ("input", "entries", "shared"))
        picks = self.candidate_blocks is not None
        fields.counts(self, "candidate_block_size", *["candidate_blocks"] * picks)
        if checks.flag("uses_candidates", self.uses_candidates) and picks:
            raise ValueError(
                f"candidate_blocks must be None with uses_candidates, got {self.candidate_blocks}"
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
        quantization: `"v3.2"` to round the latents to that format and cache them in it, or None.

    Raises:
        TypeError: If a field has the wrong type.
        ValueError: If a size, `scale` or `norm_epsilon` is not positive and finite, or
            `quantization` is unknown.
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
    quantization: Literal["v3.2"] | None = None

    def __post_init__(self) -> None:
        fields.counts(self, "hidden_size", "heads", "q_rank", "kv_rank", "nope_dim", "value_dim")
        fields.instance("rope", self.rope, Rope)
        fields.positive_numbers(self, "norm_epsilon", *["scale"] * (self.scale is not None))
        checks.one_of("quantization", self.quantization, ("v3.2", None))


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionConfig:
    """The configuration of `CompressedAttention`, apart from its indexer.

    Attributes:
        hidden_size: The width of the input and the output.
        heads: The number of heads.
        head_dim: The channels of a query, and of the one vector that is both key and value.
        q_rank: The width of the queries' latent.
        output_groups: How many groups the heads' outputs are projected in.
        output_rank: The width that each group is projected to.
        rope: The rotation of queries, keys and outputs. Its `place` must be `"last"`.
        window: How many recent tokens a query sees, itself included.
        compression: The tokens that one entry stands for, or 0 for a layer with the window alone.
        overlap: Whether an entry also pools the group before its own, as V4's do at a ratio of 4.
        version: `"v4"` normalizes each head's query, and adds a bias for a token's place in its
            group. `"v4.1"` does neither, and offers its entries to later layers.
        borrows_entries: Whether a V4.1 layer reads an earlier layer's entries, and makes none.
        quantization: The format that entries are rounded to and cached in: `"v4"`, `"v4.1"`,
            `"v4.1_fp4"`, or None for no rounding. The window takes the same one, except that it
            takes `"v4.1"` beside FP4 entries.
        norm_epsilon: The epsilon of all the norms.

    Raises:
        TypeError: If a field has the wrong type.
        ValueError: If a size or `norm_epsilon` is not positive, a choice is unknown, or the fields
            do not fit together.
    """

    hidden_size: int
    heads: int
    head_dim: int
    q_rank: int
    output_groups: int
    output_rank: int
    rope: Rope
    window: int = 128
    compression: int = 0
    overlap: bool = False
    version: Literal["v4", "v4.1"] = "v4"
    borrows_entries: bool = False
    quantization: Literal["v4", "v4.1", "v4.1_fp4"] | None = "v4"
    norm_epsilon: float = 1e-6

    def __post_init__(self) -> None:
        fields.counts(self, "hidden_size", "heads", "head_dim", "q_rank", "window")
        fields.counts(self, "output_groups", "output_rank")
        fields.positive_numbers(self, "norm_epsilon")
        checks.count("compression", self.compression)
        checks.one_of("version", self.version, ("v4", "v4.1"))
        checks.one_of("quantization", self.quantization, ("v4", "v4.1", "v4.1_fp4", None))
        _check_rope(self.rope, self.head_dim)
        checks.one_of("rope.place", self.rope.place, ("last",))
        if (channels := self.heads * self.head_dim) % self.output_groups:
            raise ValueError(
                f"output_groups must divide the heads' {channels} channels, "
                f"got {self.output_groups}"
            )
        if checks.flag("overlap", self.overlap) and self.compression < 2:
            raise ValueError(f"overlap needs a compression of 2 or more, got {self.compression}")
        can_borrow = self.version == "v4.1" and self.compression > 0
        if checks.flag("borrows_entries", self.borrows_entries) and not can_borrow:
            raise ValueError(
                "borrows_entries needs version 'v4.1' and a compression of 1 or more, "
                f"got {self.version!r} and {self.compression}"
            )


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
        attention: The config of its `SparseAttention`. It is None in DeepSeek-V4 and V4.1.
        indexer: The config of its `Indexer`. It is None if the layer selects no keys itself.
        router: The config of its `Router`. It is None if the layer has no experts.
        compressed_attention: The config of its `CompressedAttention`, in DeepSeek-V4 and V4.1.
    """

    attention: AttentionConfig | None
    indexer: IndexerConfig | None
    router: RouterConfig | None
    compressed_attention: CompressedAttentionConfig | None = field(default=None, hash=False)

    def __eq__(self, other: object) -> bool:
        """A pickle that predates `compressed_attention` is compared on the fields that it has."""
        if not isinstance(other, LayerConfig):
            return NotImplemented
        own, others = vars(self), vars(other)
        return all(own[name] == others[name] for name in own.keys() & others.keys())


def check_fit(indexer: IndexerConfig, **needed: object) -> None:
    """Checks that an attention layer's indexer has these fields."""
    fields.instance("indexer", indexer, IndexerConfig)
    for name, value in needed.items():
        if (got := getattr(indexer, name)) != value:
            raise ValueError(f"indexer.{name} must be {value!r} for this layer, got {got!r}")


def _check_rope(rope: Rope, head_dim: int) -> None:
    if (turning := fields.instance("rope", rope, Rope).channels) > head_dim:
        raise ValueError(f"head_dim must hold rope's {turning} channels, got {head_dim}")
