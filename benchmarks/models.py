"""The shapes of the published models, which the benchmarks, the tests and the manual share.

Those that have a preset come from the models' configs, and a test holds the two together. The
others come from their classes in `transformers`, or from copies of their configs. They count as
FP8, in which indexers are usually served. MiniMax-M3 is missing, as its scores have another form.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple


class Indexer(NamedTuple):
    heads: int
    k: int  # Keys, each of which stands for `compression` tokens.
    format: Literal["fp8", "fp4"] = "fp8"
    compression: int = 1
    candidate_blocks: int | None = None  # How many blocks of 8 keys later layers choose from.
    channels: int = 128

    def __str__(self) -> str:
        return f"{self.heads} heads, {self.format.upper()}, k={self.k}"


class Attention(NamedTuple):
    heads: int
    channels: int
    k: int
    value_dim: int = 512
    groups: int | None = None  # Of keys and values. Latent attention has none.
    window: int | None = None  # The newest tokens, which a query sees beside its `k` keys.

    def __str__(self) -> str:
        groups = f" in {self.groups} groups" if self.groups else ""
        return f"{self.heads} heads x {self.channels}{groups}, k={self.k}"

    def flops(self, queries: int) -> float:
        return 2 * queries * self.heads * self.k * (self.channels + self.value_dim)


class Model(NamedTuple):
    indexer: Indexer
    attention: Attention


MODELS = {
    "deepseek-v3.2": Model(Indexer(64, 2048), Attention(128, 576, 2048)),
    "deepseek-v4-flash": Model(Indexer(64, 512, "fp4", 4), Attention(64, 512, 512, window=128)),
    "deepseek-v4-pro": Model(Indexer(64, 1024, "fp4", 4), Attention(128, 512, 1024, window=128)),
    "deepseek-v4.1-flash": Model(
        Indexer(32, 512, "fp4", candidate_blocks=2048), Attention(64, 512, 512, window=128)
    ),
    "glm-5": Model(Indexer(32, 2048), Attention(64, 576, 2048)),
    # These two choose pools of 4 tokens, and attend to the tokens.
    "glm-5.3-flash": Model(Indexer(32, 512, compression=4), Attention(64, 512, 2048)),
    "qwen4-exp": Model(Indexer(4, 512, compression=4), Attention(24, 256, 2048, 256, groups=2)),
    "hy4": Model(Indexer(32, 2048), Attention(64, 576, 2048)),
    "mistral-large-4": Model(Indexer(32, 2048), Attention(64, 576, 2048)),
    "dots3-note": Model(Indexer(64, 2048), Attention(128, 576, 2048)),
    "a.x-k2": Model(Indexer(16, 2048), Attention(32, 160, 2048, 128)),
    # Attention adds the first 8 tokens and the last 128 to the chosen ones.
    "kolibri-1.1": Model(
        Indexer(12, 2048, candidate_blocks=2048), Attention(48, 128, 2184, 128, groups=4)
    ),
}


def distinct[T](part: Callable[[Model], T]) -> dict[T, list[str]]:
    """Each value that `part` has for some model, with the names of the models that share it."""
    names: dict[T, list[str]] = {}
    for name, model in MODELS.items():
        names.setdefault(part(model), []).append(name)
    return names
