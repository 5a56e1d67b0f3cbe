"""SmolLM2 in a few lines of JAX, with its attention left open for the notebook to fill in."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from jax_dsa.nnx import Rope

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Heard(NamedTuple):
    """What one layer's attention gets: `x[T, hidden]`, `q[T, H, D]`, and `k` and `v[T, G, D]`."""

    x: jax.Array
    q: jax.Array
    k: jax.Array
    v: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SmolLM:
    """The pretrained weights, with those of the layers stacked."""

    embedding: jax.Array
    final_norm: jax.Array
    layers: dict[str, jax.Array]
    head_dim: int = field(metadata={"static": True})
    rope_base: float = field(metadata={"static": True})
    epsilon: float = field(metadata={"static": True})

    def run(
        self, tokens: jax.Array, attend: Callable[[Heard, Any], Any], per_layer: Any = None
    ) -> tuple[jax.Array, Any]:
        """The last hidden states, and each layer's notes.

        `attend(heard, own)` gets its layer's part of `per_layer`, and returns `(out, notes)`.
        """
        rope = Rope(channels=self.head_dim, layout="half_split", base=self.rope_base)
        positions = jnp.arange(len(tokens))

        def layer(hidden: jax.Array, own: Any) -> tuple[jax.Array, Any]:
            w, extra = own
            x = self._norm(hidden, w["input_layernorm"])
            q, k, v = (
                (x @ w[f"self_attn.{name}_proj"]).reshape(len(x), -1, self.head_dim)
                for name in "qkv"
            )
            out, notes = attend(Heard(x, rope(q, positions), rope(k, positions), v), extra)
            hidden += out.reshape(hidden.shape) @ w["self_attn.o_proj"]
            x = self._norm(hidden, w["post_attention_layernorm"])
            gated = jax.nn.silu(x @ w["mlp.gate_proj"]) * (x @ w["mlp.up_proj"])
            return hidden + gated @ w["mlp.down_proj"], notes

        return jax.lax.scan(layer, self.embedding[tokens], (self.layers, per_layer))

    def surprise(self, hidden: jax.Array, tokens: jax.Array) -> jax.Array:
        """The negative log-likelihood of each token but the first."""
        logits = self._norm(hidden[:-1], self.final_norm) @ self.embedding.T
        return jax.nn.logsumexp(logits, -1) - logits[jnp.arange(len(logits)), tokens[1:]]

    def _norm(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        return scale * x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon)


def load() -> tuple[SmolLM, Any]:
    """The model and its tokenizer. It downloads 270 MB from Hugging Face, the first time."""
    config = json.loads(Path(hf_hub_download(NAME, "config.json")).read_bytes())
    tensors = load_file(hf_hub_download(NAME, "model.safetensors"))

    def stacked(name: str) -> jax.Array:
        numbers = range(config["num_hidden_layers"])
        weights = [tensors[f"model.layers.{i}.{name}.weight"].T for i in numbers]
        return jnp.asarray(np.stack(weights), jnp.float32)

    first = "model.layers.0."
    names = [n.removeprefix(first).removesuffix(".weight") for n in tensors if n.startswith(first)]
    model = SmolLM(
        embedding=jnp.asarray(tensors["model.embed_tokens.weight"], jnp.float32),
        final_norm=jnp.asarray(tensors["model.norm.weight"], jnp.float32),
        layers={name: stacked(name) for name in names},
        head_dim=config["hidden_size"] // config["num_attention_heads"],
        rope_base=config["rope_theta"],
        epsilon=config["rms_norm_eps"],
    )
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    # tokenizers 1.0 encodes with a compiled copy. transformers still needs an earlier release.
    return model, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
