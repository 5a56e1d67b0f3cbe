"""Every table of routes, for `python -m jax_dsa info`, the manual and the tests."""

from jax_dsa._ops.attention import routes as attention
from jax_dsa._ops.expanded_mla import routes as expanded_mla
from jax_dsa._ops.indexer import routes as indexer
from jax_dsa._ops.indexer_loss import routes as indexer_loss
from jax_dsa._ops.key_sets import routes as key_sets
from jax_dsa._ops.moe_gate import routes as moe_gate
from jax_dsa._ops.top_k import routes as top_k
from jax_dsa._ops.up_projection import routes as up_projection

OPS = (
    top_k.TOP_K,
    indexer.SCORES,
    indexer.SCORES_BACKWARD,
    indexer.TOP_K,
    indexer.CANDIDATES,
    attention.MLA,
    attention.MLA_BACKWARD,
    attention.MLA_WINDOWS,
    attention.MLA_WINDOWS_BACKWARD,
    key_sets.KEY_SETS,
    key_sets.KEY_SETS_BACKWARD,
    attention.GROUPED,
    attention.GROUPED_BACKWARD,
    attention.GROUPED_WINDOWS,
    attention.GROUPED_WINDOWS_BACKWARD,
    up_projection.UP_PROJECTION,
    up_projection.UP_PROJECTION_BACKWARD,
    expanded_mla.EXPANDED_MLA,
    expanded_mla.EXPANDED_MLA_BACKWARD,
    indexer_loss.SLOT_ATTENTION,
    indexer_loss.SPARSE,
    indexer_loss.SPARSE_BACKWARD,
    indexer_loss.WINDOW_LSE,
    indexer_loss.DENSE,
    indexer_loss.DENSE_BACKWARD,
    moe_gate.MOE_GATE,
)
