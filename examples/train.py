"""Trains a small language model on a novel, by DeepSeek's recipe for sparse attention.

The model trains with dense attention, warms up its indexers, and goes on with sparse attention.
It is then saved and restored, and both copies write from a paged cache. It takes a few minutes on
one CPU core, and shares its batches and parameters between 1, 2, 4 or 8 devices.
"""

import argparse
import math
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from language_model import Config, LanguageModel
from matplotlib.figure import Figure
from tqdm import trange

from jax_dsa.nnx import AttentionConfig, IndexerConfig, Rope

BOOK = Path(__file__).with_name("thursday.txt")
PROMPTS = "Syme", "The Professor looked at", '"I am'
ROWS, PAGE_SIZE, NEW_TOKENS, TEMPERATURE = 8, 64, 70, 0.6
NEWLINE = ord("\n")

type History = list[dict[str, float]]  # Each step's losses, by name.


def small(dtype: DTypeLike) -> Config:
    """A model that one CPU core can train."""
    shared: Any = {"hidden_size": 128, "q_rank": 64, "rope": Rope(channels=16, layout="half_split")}
    attention = AttentionConfig(heads=4, kv_rank=48, nope_dim=16, value_dim=32, **shared)
    indexer = IndexerConfig(heads=2, head_dim=32, k=16, **shared)
    return Config(2, attention, indexer, dtype)


def large(dtype: DTypeLike) -> Config:
    """Its latents of 512 + 64 channels and its 32 index heads of 128 suit Hopper's kernels."""
    shared: Any = {"hidden_size": 256, "q_rank": 96, "rope": Rope(channels=64, layout="half_split")}
    attention = AttentionConfig(heads=16, kv_rank=512, nope_dim=32, value_dim=32, **shared)
    indexer = IndexerConfig(heads=32, head_dim=128, k=64, **shared)
    return Config(4, attention, indexer, dtype)


MODELS = {"small": small, "large": large}
CPU_DEFAULTS = {"model": "small", "dtype": "float32", "steps": 600, "length": 256}
GPU_DEFAULTS = {"model": "large", "dtype": "bfloat16", "steps": 240, "length": 1024}


# The data


class Batch(NamedTuple):
    """Rows of paragraphs, packed end to end. Each field is int32 `[ROWS, length]`."""

    tokens: jax.Array
    targets: jax.Array
    positions: jax.Array  # A token's place in its paragraph.
    segment_ids: jax.Array  # Its paragraph's number in the row. 0 would mark padding.


def read_book() -> np.ndarray:
    """The book's bytes, with each paragraph on one line. A newline is a paragraph's first token."""
    paragraphs = re.split(r"\n\s*\n", BOOK.read_text(encoding="utf-8-sig").strip())
    text = "".join("\n" + " ".join(paragraph.split()) for paragraph in paragraphs)
    return np.array(list(text.encode()), np.int32)


def batches(text: np.ndarray, length: int) -> Iterator[Batch]:
    """Rows from random places in the text, split between the devices."""
    random, columns = np.random.default_rng(0), np.arange(length)
    while True:
        places = random.integers(len(text) - length, size=(ROWS, 1)) + columns
        is_first = text[places] == NEWLINE
        positions = columns - np.maximum.accumulate(is_first * columns, axis=1)
        fields = text[places], text[places + 1], positions, 1 + is_first.cumsum(axis=1)
        yield Batch(*jax.device_put(fields, P("data")))


# Training


@dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    learning_rate: float
    learners: Any  # A filter for the parameters that learn.
    dense: bool
    with_loss: bool


def recipe(steps: int) -> list[Stage]:
    indexers = nnx.PathContains("indexer")
    return [
        Stage("dense", steps, 4e-3, nnx.Not(indexers), dense=True, with_loss=False),
        Stage("warm-up", math.ceil(steps / 4), 4e-3, indexers, dense=True, with_loss=True),
        Stage("sparse", math.ceil(steps / 2), 1e-3, nnx.Param, dense=False, with_loss=True),
    ]


def losses_of(model: LanguageModel, batch: Batch, **options: bool) -> dict[str, jax.Array]:
    """The language model's loss and, `with_loss`, the indexers', in nats for each token."""
    logits, indexer_losses = model(
        batch.tokens, batch.positions, segment_ids=batch.segment_ids, **options
    )
    losses = {"language": optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)}
    if indexer_losses is not None:
        losses["indexer"] = indexer_losses
    return jax.tree.map(jnp.mean, losses)


def summary(history: History) -> str:
    means = {name: np.mean([losses[name] for losses in history]) for name in history[0]}
    return ", ".join(f"{name} loss {mean:.3f}" for name, mean in means.items())


def train(model: LanguageModel, stage: Stage, data: Iterator[Batch]) -> History:
    """Runs one stage, which updates the model in place."""
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, stage.learning_rate, stage.steps // 10, stage.steps, stage.learning_rate / 10
    )
    optimizer = nnx.Optimizer(model, optax.adamw(schedule, b2=0.95), wrt=stage.learners)

    # The sum does not mix the losses. The indexers learn from their own alone, and it reaches no
    # other parameter.
    @nnx.grad(argnums=nnx.DiffState(0, stage.learners), has_aux=True)
    def differentiate(model: LanguageModel, batch: Batch) -> Any:
        losses = losses_of(model, batch, dense=stage.dense, with_loss=stage.with_loss)
        return sum(losses.values()), losses

    @nnx.jit(donate_argnames=("model", "optimizer"))
    def step(model: LanguageModel, optimizer: nnx.Optimizer, batch: Batch) -> Any:
        gradients, losses = differentiate(model, batch)
        optimizer.update(model, gradients)
        return losses

    history, times, interval = [], [], math.ceil(stage.steps / 4)
    for done in (progress := trange(1, stage.steps + 1, leave=False, disable=None)):
        batch = next(data)
        history.append(jax.tree.map(float, step(model, optimizer, batch)))
        times.append(time.perf_counter())
        progress.set_postfix(history[-1], refresh=False)
        if done in (1, stage.steps) or done % interval == 0:
            progress.write(f"  step {done:4}: {summary(history[-1:])}")
    speed = batch.tokens.size / np.median(np.diff(times))
    print(f"  {speed:,.0f} tokens a second, in the median step")
    return history


def evaluate(model: LanguageModel, held_out: list[Batch]) -> None:
    """Prints the losses on unseen text. Good indexers make sparse attention as good as dense."""
    measure = jax.jit(losses_of, static_argnames=("dense", "with_loss"))
    for name, dense in {"dense": True, "sparse": False}.items():
        each = [measure(model, batch, dense=dense, with_loss=True) for batch in held_out]
        print(f"  held out, with {name:>6} attention: {summary(jax.device_get(each))}")


def plot(histories: dict[str, History], path: Path) -> None:
    figure, first = Figure(figsize=(10, 4), layout="constrained"), 0
    panels = figure.subplot_mosaic([["language", "indexer"]], sharex=True)
    for number, (stage, history) in enumerate(histories.items()):
        steps, first = first + np.arange(len(history)), first + len(history)
        for name in history[0]:
            panels[name].plot(steps, [x[name] for x in history], f"C{number}", label=stage, lw=1)
    for name, panel in panels.items():
        panel.set(title=f"The {name} loss", xlabel="Step", ylabel="Nats for each token")
        panel.legend()
    figure.savefig(path)


# Saving and restoring


def save(model: LanguageModel, path: Path) -> None:
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, nnx.state(model))


def restore(config: Config, path: Path) -> LanguageModel:
    """Reads each parameter straight into its place on the mesh."""
    mesh = jax.sharding.get_mesh()
    graph, shapes = nnx.get_abstract_model(lambda: LanguageModel(config, nnx.Rngs(0)), mesh)
    with ocp.StandardCheckpointer() as checkpointer:
        return nnx.merge(graph, checkpointer.restore(path, shapes))


# Generating


@jax.jit(donate_argnames="cache")
def sample(
    model: LanguageModel, tokens: Any, positions: Any, cache: Any, page_tables: Any, seed: int
) -> tuple[jax.Array, Any]:
    """Adds the tokens to the cache, and draws each row's next one."""
    logits, cache = model.extend(tokens, positions, cache, page_tables)
    return jax.random.categorical(jax.random.key(seed), logits[:, -1:] / TEMPERATURE), cache


def generate(model: LanguageModel) -> list[str]:
    """Continues each prompt, at most to the end of its paragraph."""
    prompts = [f"\n{prompt}".encode() for prompt in PROMPTS]
    width = max(map(len, prompts))
    tokens = np.array([list(prompt.rjust(width)) for prompt in prompts])
    # The prompts are padded on the left, where their positions are negative.
    positions = np.array([np.arange(len(prompt) - width, len(prompt)) for prompt in prompts])

    # A server would hand out pages as sequences grow. Any page can be anywhere in the pool.
    shape = model.config.layers, len(prompts), math.ceil((width + NEW_TOKENS) / PAGE_SIZE)
    page_tables = np.random.default_rng(0).permutation(math.prod(shape)).reshape(shape)
    cache = model.init_cache(page_tables.size, PAGE_SIZE)

    written = []
    for seed in range(NEW_TOKENS):  # The first call takes the prompts, and the others one token.
        tokens, cache = sample(model, tokens, positions, cache, page_tables, seed)
        positions = positions[:, -1:] + 1
        written.append(tokens)
    endings = [bytes(row).partition(b"\n")[0] for row in np.hstack(written).tolist()]
    return [a + b.decode(errors="replace") for a, b in zip(PROMPTS, endings, strict=True)]


# The whole run


def parse_arguments(longest_row: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--model", choices=MODELS, help="the model's size")
    option("--dtype", choices=["float32", "bfloat16"], help="what the blocks compute in")
    option("--steps", type=int, help="steps of dense training; the other stages take fewer")
    option("--length", type=int, help="tokens in a row")
    option("--out", type=Path, default="runs", help="where each run gets a new folder")
    parser.set_defaults(**GPU_DEFAULTS if jax.default_backend() == "gpu" else CPU_DEFAULTS)
    arguments = parser.parse_args()
    if arguments.steps < 10:
        parser.error(f"--steps must be at least 10, got {arguments.steps}")
    if not 0 < arguments.length <= longest_row:
        parser.error(f"--length must be from 1 to {longest_row}, got {arguments.length}")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder: {error}")
    return arguments


def main() -> None:
    book = read_book()
    text, held_out_text = np.split(book, [len(book) * 19 // 20])
    arguments = parse_arguments(longest_row=len(held_out_text) - 1)
    config = MODELS[arguments.model](jnp.dtype(arguments.dtype))
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M-"), dir=arguments.out))

    devices = math.gcd(jax.device_count(), ROWS)  # Each one needs the same number of rows.
    jax.set_mesh(jax.make_mesh((devices,), ("data",), (AxisType.Auto,)))
    model = jax.jit(lambda: LanguageModel(config, nnx.Rngs(0)))()
    size = sum(x.size for x in jax.tree.leaves(model))
    hardware = f"{devices} x {jax.devices()[0].device_kind}"
    print(f"Training {size:,} parameters in {arguments.dtype}, on {hardware}.")

    data, unseen = batches(text, arguments.length), batches(held_out_text, arguments.length)
    held_out, histories = [next(unseen) for _ in range(4)], {}
    for stage in recipe(arguments.steps):
        print(f"\nThe {stage.name} stage:")
        histories[stage.name] = train(model, stage, data)
        evaluate(model, held_out)
    plot(histories, folder / "losses.png")
    save(model, folder / "checkpoint")
    print(f"\nThe checkpoint and the plot of the losses are in {folder}")

    texts = generate(model)
    print("\nThe trained model writes:", *texts, sep="\n  ")
    restored_texts = generate(restore(config, folder / "checkpoint"))
    print("The restored model writes:", *restored_texts, sep="\n  ")
    if restored_texts != texts:
        raise SystemExit("The two texts differ: something is wrong.")
    print("The restored model generates the same text.")


if __name__ == "__main__":
    main()
