"""The settings of an indexer and of a router that all the models spell alike."""

from typing import Any

from jax_dsa._core import checks
from jax_dsa._ops.moe_gate.api import Activation
from jax_dsa.nnx._checkpoints.config_file import Settings
from jax_dsa.nnx._layers.config import IndexerConfig, RouterConfig

_ACTIVATIONS: dict[str, Activation] = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "sqrtsoftplus": "sqrt_softplus",
}


def indexer_config(model: Settings, **fields: Any) -> IndexerConfig:
    return IndexerConfig(
        hidden_size=model["hidden_size"],
        q_rank=model["q_lora_rank"],
        heads=model["index_n_heads"],
        head_dim=model["index_head_dim"],
        k=model["index_topk"],
        **fields,
    )


def router_config(
    model: Settings,
    usual_activation: str,
    experts: int | None = None,
    hash_vocabulary: int | None = None,
) -> RouterConfig:
    if hash_vocabulary is None:  # The other methods have no bias, and rank groups differently.
        checks.one_of("topk_method", model.get("topk_method", "noaux_tc"), ("noaux_tc",))
    if (temperature := model.get("gate_temp", 1)) != 1:
        raise ValueError(f"gate_temp must be 1, got {temperature}")
    activation = model.get("scoring_func", usual_activation)
    return RouterConfig(
        hidden_size=model["hidden_size"],
        experts=model.get("num_local_experts") or experts or model["n_routed_experts"],
        k=model["num_experts_per_tok"],
        activation=_ACTIVATIONS[checks.one_of("scoring_func", activation, list(_ACTIVATIONS))],
        scale=model["routed_scaling_factor"],
        renormalize=model.get("norm_topk_prob", True),
        hash_vocabulary=hash_vocabulary,
    )
