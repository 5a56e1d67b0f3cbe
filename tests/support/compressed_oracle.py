"""DeepSeek-V4's and V4.1's attention layers in float64 NumPy, straight from their equations.

`settings` has the published config's fields (for V4.1, those of `text_config`). `weights` has the
checkpoint's tensors, dequantized, as [out, in]. An input is one normed sequence [T, hidden].

`quantize` rounds what the models cache (window rows, entries and index keys) and the index
queries. It rounds no other activation. V4's Hadamard rotation changes no exact score, so it is
applied only with the rounding.

A float32 layer can fall on the other side of a rounding boundary or of a near-tie. So `given` maps
names of `Steps` to the caller's own values, from which the later steps then go on. The result still
holds the oracle's value for that step, so a test can check each step by itself.
"""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

E4M3, E2M1, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.bfloat16


@dataclass
class Steps:
    """What a layer makes, with N = T // ratio. What it lacks or inherits is None."""

    output: np.ndarray | None = None  # [T, hidden]
    rows: np.ndarray | None = None  # [T, head_dim], the window's
    entries: np.ndarray | None = None  # [N, head_dim]
    index_queries: np.ndarray | None = None  # [T, index_n_heads, index_head_dim]
    index_keys: np.ndarray | None = None  # [N, index_head_dim]
    scores: np.ndarray | None = None  # [T, N], -inf where unseen or no candidate
    selection: np.ndarray | None = None  # [T, index_topk] entries, as `top_k` lists them
    indexer_loss: np.ndarray | None = None  # [T], over the selection
    block_scores: np.ndarray | None = None  # [T, blocks], +inf for the newest block
    candidates: np.ndarray | None = None  # [T, candidate_topk_blocks] blocks, likewise
    unrounded: dict = field(default_factory=dict)  # the four rounded steps, just before rounding


def v4_layer(x, settings, weights, layer_id, *, quantize=False, given=None):
    """The `Steps` of one V4 layer."""
    layer = _Layer(x, settings, weights, layer_id, quantize, given)
    ratio, tokens = layer.ratio, range(len(x))

    def round_latents(v):
        plain, rotary = np.split(v, [v.shape[-1] - settings["qk_rope_head_dim"]], axis=-1)
        return np.concatenate([round_fp8(plain, 64), _nearest(rotary, BF16)], axis=-1)

    def rotate(v):
        return hadamard(v) if quantize else v

    rows = layer.step("rows", layer.rows(), round_latents)
    entries = selection = None
    if ratio:
        latents = layer.pool("compressor", overlap=ratio == 4, ape=True)
        entries = layer.step("entries", layer.rope(latents, ratio), round_latents)
        selection = [np.arange((t + 1) // ratio) for t in tokens]
    if ratio == 4:
        keys = layer.rope(layer.pool("indexer.compressor", overlap=True, ape=True), ratio)
        keys = layer.step("index_keys", rotate(keys), round_mxfp4)
        queries = layer.step("index_queries", rotate(layer.index_queries()), round_mxfp4)
        scores = layer.step("scores", layer.index_scores(queries, keys))
        selection = layer.step("selection", top_k(scores, settings["index_topk"]))
    return layer.attend(layer.norm(layer.queries()), rows, entries, selection)


def v41_stack(inputs, settings, weights, *, quantize=False, given=None):
    """The `Steps` of V4.1's first layers, one for each input. `given` is keyed by layer first."""
    source, size = settings["candidate_source_layer_id"], settings.get("candidate_block_size")
    entries = keys = selection = candidates = None
    results = []
    for n, x in enumerate(inputs):
        layer = _Layer(x, settings, weights, n, quantize, (given or {}).get(n))
        rows = layer.step("rows", layer.rows(), lambda v: round_fp8(v, 32))
        if n in settings["kv_source_layer_ids"]:
            latents = layer.pool("compressor", overlap=False, ape=False)
            entries = layer.step("entries", layer.rope(latents, layer.ratio), round_fp4)
            keys = layer.norm(layer.linear("indexer.wk", latents), "indexer.k_norm")
            keys = layer.step("index_keys", layer.rope(keys, layer.ratio), round_mxfp4)
        if n in settings["index_source_layer_ids"]:
            queries = layer.step("index_queries", layer.index_queries(), round_mxfp4)
            scores = layer.index_scores(queries, keys)
            if 0 <= source < n:
                for t, blocks in enumerate(candidates):
                    scores[t, ~np.isin(np.arange(len(keys)) // size, blocks)] = -np.inf
            scores = layer.step("scores", scores)
            if n == source:
                best = layer.step("block_scores", _block_scores(scores, layer.ratio, size))
                best = top_k(best, settings["candidate_topk_blocks"])
                candidates = layer.step("candidates", best)
            selection = layer.step("selection", top_k(scores, settings["index_topk"]))
        results.append(layer.attend(layer.queries(), rows, entries, selection))
    return results


def random_weights(settings, seed=0):
    """Float32 weights for every layer of V4 or V4.1, with values that bfloat16 holds exactly."""
    rng, weights = np.random.default_rng(seed), {}
    for n in range(settings["num_hidden_layers"]):
        for name, shape in _shapes(settings, n).items():
            value = rng.standard_normal(shape)
            if name.endswith("norm.weight"):
                value = 1 + value / 4
            elif name.endswith(".weight"):
                value = value / np.sqrt(shape[1])
            weights[f"layers.{n}.attn.{name}"] = value.astype(BF16).astype(np.float32)
    return weights


def top_k(scores, k):
    """Each row's best k columns above -inf, ascending, then -1. The earlier column wins a tie."""
    chosen = np.full((len(scores), k), -1, np.int32)
    for t, row in enumerate(scores):
        best = np.argsort(-row, kind="stable")[:k]
        best = np.sort(best[row[best] > -np.inf])
        chosen[t, : len(best)] = best
    return chosen


def round_fp8(v, block):
    """e4m3 codes under power-of-two scales."""
    return _round_blocks(v, block, E4M3, lambda amax: _power_of_two(np.maximum(amax, 1e-4) / 448))


def round_mxfp4(v):
    """e2m1 codes under power-of-two scales, in blocks of 32."""
    return _round_blocks(v, 32, E2M1, lambda amax: _power_of_two(np.maximum(amax / 6, 2.0**-126)))


def round_fp4(v):
    """e2m1 codes under e4m3 scales, in blocks of 16."""
    return _round_blocks(v, 16, E2M1, lambda amax: _nearest(np.maximum(amax / 6, 2.0**-9), E4M3))


def hadamard(v):
    matrix = np.ones((1, 1))
    while len(matrix) < v.shape[-1]:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return v @ matrix / np.sqrt(len(matrix))


class _Layer:
    """The equations that both models share, on one layer's input and weights."""

    def __init__(self, x, settings, weights, layer_id, quantize, given):
        prefix = f"layers.{layer_id}.attn."
        self.weights = {
            name.removeprefix(prefix): np.asarray(value, np.float64)
            for name, value in weights.items()
            if name.startswith(prefix)
        }
        self.x, self.settings, self.quantize = np.asarray(x, np.float64), settings, quantize
        self.ratio = settings["compress_ratios"][layer_id]
        self.frequencies = _frequencies(settings, self.ratio)
        self.qr = self.norm(self.linear("wq_a", self.x), "q_norm")
        self.steps, self.given = Steps(), dict(given or {})

    def step(self, name, value, rounding=None):
        """Records the oracle's value, and returns the one to go on from."""
        if rounding:
            self.steps.unrounded[name] = value
            value = rounding(value) if self.quantize else value
        setattr(self.steps, name, value)
        return np.asarray(self.given.pop(name, value), value.dtype)

    def linear(self, name, v):
        return v @ self.weights[f"{name}.weight"].T

    def norm(self, v, name=None):
        v = v / np.sqrt(np.mean(v**2, axis=-1, keepdims=True) + self.settings["rms_norm_eps"])
        return v * self.weights[f"{name}.weight"] if name else v

    def rope(self, v, stride=1):
        """Turns the last channels of v[i], in neighbouring pairs, to position i * stride."""
        turned, first = v.copy(), v.shape[-1] - self.settings["qk_rope_head_dim"]
        for i in range(len(v)):
            angles = i * stride * self.frequencies
            even, odd = v[i, ..., first::2], v[i, ..., first + 1 :: 2]
            turned[i, ..., first::2] = even * np.cos(angles) - odd * np.sin(angles)
            turned[i, ..., first + 1 :: 2] = even * np.sin(angles) + odd * np.cos(angles)
        return turned

    def queries(self):
        """Before RoPE, as V4 normalizes them first."""
        return self.linear("wq_b", self.qr).reshape(len(self.x), -1, self.settings["head_dim"])

    def rows(self):
        return self.rope(self.norm(self.linear("wkv", self.x), "kv_norm"))

    def pool(self, name, *, overlap, ape):
        """One normed latent for each finished group of tokens, before RoPE."""
        r, width = self.ratio, len(self.weights[f"{name}.norm.weight"])
        values = self.linear(f"{name}.wkv", self.x)
        if r == 1 and not ape:  # A group of one has no gate.
            return self.norm(values, f"{name}.norm")
        logits = self.linear(f"{name}.wgate", self.x)
        if ape:
            logits += self.weights[f"{name}.ape"][np.arange(len(self.x)) % r]
        pooled = np.zeros((len(self.x) // r, width))
        for j in range(len(pooled)):
            slots = [np.s_[r * j : r * (j + 1), -width:]]
            if overlap and j > 0:  # The group before gives the first half of its channels.
                slots.append(np.s_[r * (j - 1) : r * j, :width])
            gates = _softmax(np.concatenate([logits[slot] for slot in slots]))
            pooled[j] = (gates * np.concatenate([values[slot] for slot in slots])).sum(axis=0)
        return self.norm(pooled, f"{name}.norm")

    def index_queries(self):
        queries = self.linear("indexer.wq_b", self.qr)
        return self.rope(queries.reshape(len(self.x), -1, self.settings["index_head_dim"]))

    def index_scores(self, queries, keys):
        tokens, heads, width = queries.shape
        head_weights = self.linear("indexer.weights_proj", self.x) / np.sqrt(heads * width)
        scores = np.full((tokens, len(keys)), -np.inf)
        for t in range(tokens):
            visible = (t + 1) // self.ratio
            scores[t, :visible] = head_weights[t] @ np.maximum(queries[t] @ keys[:visible].T, 0)
        return scores

    def attend(self, queries, rows, entries, selection):
        """One softmax over the window, the selected entries and the sink, then the projection."""
        if self.given:
            raise ValueError(f"given names {sorted(self.given)}, which this layer does not make")
        heads, scores = np.zeros_like(queries), self.steps.scores
        self.steps.indexer_loss = None if scores is None else np.zeros(len(queries))
        for t, q in enumerate(self.rope(queries)):
            kv = rows[max(0, t + 1 - self.settings["sliding_window"]) : t + 1]
            if self.ratio:
                chosen = selection[t][selection[t] >= 0]
                kv = np.concatenate([kv, entries[chosen]])
            logits = np.vstack([kv @ q.T / np.sqrt(q.shape[-1]), self.weights["attn_sink"]])
            weights = _softmax(logits)[:-1]
            heads[t] = weights.T @ kv
            if scores is not None and len(chosen):
                target = weights[-len(chosen) :].sum(axis=1)
                target /= target.sum()
                self.steps.indexer_loss[t] = target @ np.log(target / _softmax(scores[t, chosen]))
        groups = self.settings["o_groups"]
        parts = np.split(self.rope(heads, -1).reshape(len(heads), -1), groups, axis=1)
        matrices = np.split(self.weights["wo_a.weight"], groups)
        low_rank = [part @ matrix.T for part, matrix in zip(parts, matrices, strict=True)]
        self.steps.output = self.linear("wo_b", np.concatenate(low_rank, axis=1))
        return self.steps


def _frequencies(settings, ratio):
    """A layer with entries has its own base, and YaRN."""
    pairs, yarn = settings["qk_rope_head_dim"] // 2, settings.get("rope_scaling")
    base = settings["compress_rope_theta" if ratio else "rope_theta"]
    frequencies = float(base) ** (-np.arange(pairs) / pairs)
    if not (ratio and yarn):
        return frequencies

    def pair_that_turns(times):
        length = yarn["original_max_position_embeddings"]
        return pairs * np.log(length / (2 * np.pi * times)) / np.log(base)

    low = max(np.floor(pair_that_turns(yarn["beta_fast"])), 0)
    high = min(np.ceil(pair_that_turns(yarn["beta_slow"])), 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - low) / max(high - low, 1e-3), 0, 1)
    return frequencies * (1 - ramp + ramp / yarn["factor"])


def _block_scores(scores, ratio, size):
    best = np.zeros((len(scores), -(-scores.shape[1] // size)))
    for block in range(best.shape[1]):
        best[:, block] = scores[:, block * size : (block + 1) * size].max(axis=1)
    for t in range(ratio - 1, len(scores)):
        newest = (t + 1) // ratio - 1
        best[t, newest // size] = np.inf
    return best


def _softmax(logits):
    """Over the first axis."""
    mass = np.exp(logits - logits.max(axis=0))
    return mass / mass.sum(axis=0)


def _nearest(v, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(v, -largest, largest).astype(dtype).astype(np.float64)


def _power_of_two(v):
    return 2.0 ** np.ceil(np.log2(v))


def _round_blocks(v, block, dtype, scale_for):
    blocks = np.asarray(v, np.float64).reshape(*v.shape[:-1], v.shape[-1] // block, block)
    scales = scale_for(np.abs(blocks).max(axis=-1, keepdims=True))
    return (_nearest(blocks / scales, dtype) * scales).reshape(v.shape)


def _shapes(settings, n):
    hidden, rank, width = settings["hidden_size"], settings["q_lora_rank"], settings["head_dim"]
    heads, groups = settings["num_attention_heads"], settings["o_groups"]
    ratio, low_rank = settings["compress_ratios"][n], groups * settings["o_lora_rank"]
    index_heads, index_width = settings.get("index_n_heads"), settings.get("index_head_dim")
    shapes = {
        "wq_a.weight": (rank, hidden),
        "q_norm.weight": (rank,),
        "wq_b.weight": (heads * width, rank),
        "wkv.weight": (width, hidden),
        "kv_norm.weight": (width,),
        "attn_sink": (heads,),
        "wo_a.weight": (low_rank, heads * width // groups),
        "wo_b.weight": (hidden, low_rank),
    }
    if "kv_source_layer_ids" in settings:  # V4.1
        has_indexer = n in settings["index_source_layer_ids"]
        if n in settings["kv_source_layer_ids"]:
            shapes["compressor.wkv.weight"] = (width, hidden)
            shapes["compressor.norm.weight"] = (width,)
            shapes["indexer.wk.weight"] = (index_width, width)
            shapes["indexer.k_norm.weight"] = (index_width,)
            if ratio > 1:
                shapes["compressor.wgate.weight"] = (width, hidden)
    else:
        has_indexer = ratio == 4
        compressors = {"compressor": width} if ratio else {}
        if has_indexer:
            compressors["indexer.compressor"] = index_width
        for name, channels in compressors.items():
            projected = 2 * channels if ratio == 4 else channels
            shapes[f"{name}.wkv.weight"] = shapes[f"{name}.wgate.weight"] = (projected, hidden)
            shapes[f"{name}.ape"] = (ratio, projected)
            shapes[f"{name}.norm.weight"] = (channels,)
    if has_indexer:
        shapes["indexer.wq_b.weight"] = (index_heads * index_width, rank)
        shapes["indexer.weights_proj.weight"] = (index_heads, hidden)
    return shapes
