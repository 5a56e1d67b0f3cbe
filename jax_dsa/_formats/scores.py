"""What a scorer hands to a selector: scores for one chunk of queries at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import jax

from jax_dsa._core.dims import Dim


@dataclass(frozen=True)
class ChunkScorer:
    """Scores chunks of queries against keys that it holds.

    Attributes:
        score: Given the span of batch entries and the row operands of a chunk, returns its scores.
        row_bytes: The temporary memory of one query.
        budget: The memory that is left for chunks.
    """

    score: Callable[..., jax.Array]
    row_bytes: Dim
    budget: int
