"""Every Triton kernel compiles for each chip at its largest sizes, and fits its shared memory."""

import functools
import importlib
import pkgutil
import re
import subprocess
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jax_dsa
from jax_dsa import Candidates, KeySet, PagedKeys, kernels
from jax_dsa._core import gpu
from jax_dsa._formats.rotation import Rotation
from jax_dsa._ops.up_projection.api import absorb_queries

pytestmark = pytest.mark.architectures

# The most that one block may have, by compute capability.
SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
TRITON = {"implementation": "triton"}
BF16, F32 = jnp.bfloat16, jnp.float32


def array(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def vectors(format, *shape):
    quantize = {"fp8": jax_dsa.quantize_fp8, "fp4": jax_dsa.quantize_fp4}.get(format)
    return jax.eval_shape(quantize, array(*shape)) if quantize else array(*shape, dtype=format)


def top_k():
    return partial(jax_dsa.top_k, k=4096, **TRITON), array(64, 65536, dtype=F32)


def dense_scores(format):
    operands = vectors(format, 64, 128, 128), vectors(format, 4096, 128), array(64, 128)
    return partial(jax_dsa.indexer_scores, **TRITON), *operands


def paged_scores(q_format, key_format, queries=4):
    keys = PagedKeys(vectors(key_format, 64, 64, 128), array(64, dtype=jnp.int32))
    operands = vectors(q_format, queries, 128, 128), keys, array(queries, 128)
    return partial(jax_dsa.indexer_scores, ends=99, **TRITON), *operands


def wide_scores(format, is_paged):
    heads = 64 if format == F32 else 128
    pool = vectors(format, 64, 64, 256)
    keys = PagedKeys(pool, array(64, dtype=jnp.int32)) if is_paged else vectors(format, 4096, 256)
    operands = vectors(format, 4, heads, 256), keys, array(4, heads)
    return partial(jax_dsa.indexer_scores, ends=99, **TRITON), *operands


def candidates():
    def select(q, keys, weights, blocks):
        return jax_dsa.indexer_top_k(
            q, keys, weights, 4096, candidates=Candidates(blocks, 8, origins=blocks[:, 0]), **TRITON
        )

    return select, array(4, 128, 128), array(4096, 128), array(4, 128), array(4, 9, dtype=jnp.int32)


def attention(channels, value_dim, is_latent, **options):
    options |= TRITON

    def total(q, k, v, indices):
        if is_latent:
            return jax_dsa.sparse_mla(q, k[:, 0], indices, value_dim=value_dim, **options).sum()
        return jax_dsa.sparse_attention(q, k, v, indices, **options).sum()

    operands = array(1, 128, channels), array(99, 1, channels), array(99, 1, value_dim)
    return jax.grad(total, (0, 1, 2)), *operands, array(1, 16384, dtype=jnp.int32)


def key_sets(channels, *formats, heads=128):
    def attend(q, pools, table, indices):
        window, chosen = (PagedKeys(pool, table) for pool in pools)
        sets = [KeySet(window, starts=9, ends=99), KeySet(chosen, indices)]
        return jax_dsa.sparse_mla(q, sets, value_dim=512, **TRITON)

    pool = array(99, 64, channels)
    pools = [
        jax.eval_shape(partial(jax_dsa.quantize_latents, format=format), pool) if format else pool
        for format in formats
    ]
    integers = array(99, dtype=jnp.int32), array(256, 2048, dtype=jnp.int32)
    return attend, array(256, heads, channels), pools, *integers


def shared_keys(channels, has_indices, **options):
    def total(q, k, v, indices):
        return jax_dsa.sparse_attention(q, k, v, indices, ends=99, **TRITON, **options).sum()

    operands = array(4096, 32, channels), array(4096, 2, channels), array(4096, 2, channels)
    return (
        jax.grad(total, (0, 1, 2)),
        *operands,
        array(4096, 64, dtype=jnp.int32) if has_indices else None,
    )


def loss(heads, channels, deterministic=False):
    def total(*operands):
        return jax_dsa.indexer_loss(*operands, deterministic=deterministic, **TRITON).sum()

    indexer = array(8, heads, channels), array(99, channels), array(8, heads)
    attended = array(8, 128, 576), array(99, 1, 576), array(8, 256, dtype=jnp.int32)
    return jax.grad(total, (0, 1, 2)), *indexer, *attended


def loss_with_lse():
    def loss(*operands):
        return jax_dsa.indexer_loss(*operands, lse=operands[3][..., 0], **TRITON)

    indexer = array(8, 64, 128), array(99, 128), array(8, 64)
    return loss, *indexer, array(8, 128, 576), array(99, 1, 576), array(8, 256, dtype=jnp.int32)


def dense_loss(heads, channels, attention_channels):
    def total(*operands):
        return jax_dsa.indexer_loss(*operands, **TRITON).sum()

    indexer = array(256, heads, channels), array(99, channels), array(256, heads)
    attended = array(256, 4, attention_channels), array(99, 2, attention_channels)
    return jax.value_and_grad(total, (0, 1, 2)), *indexer, *attended


def up_projection(tokens, is_interleaved):
    def total(q, up, cos):
        return absorb_queries(q, up, Rotation(cos, cos, is_interleaved), "triton").sum()

    operands = array(tokens, 8, 192), array(512, 8, 256), array(tokens, 32, dtype=F32)
    return jax.value_and_grad(total), *operands


def gate():
    def route(logits, bias):
        return jax_dsa.moe_gate(logits, 64, bias=bias, num_groups=32, top_groups=16, **TRITON)

    return route, array(4096, 1024, dtype=F32), array(1024, dtype=F32)


def largest_calls(capability):
    """The largest call for each choice of tiles that a launcher makes."""
    yield from (top_k(), candidates(), gate())
    yield from (up_projection(64, True), up_projection(4096, False))
    yield from map(dense_scores, ["fp8", BF16, F32])
    yield from (paged_scores(format, format) for format in (BF16, F32))
    yield from (wide_scores("fp8", False), wide_scores(BF16, True), wide_scores(F32, True))
    if capability >= 89:
        yield wide_scores("fp4", True)
        yield from (paged_scores(format, "fp4") for format in ("fp4", BF16, F32))
        yield from (paged_scores("fp8", "fp8"), paged_scores("fp4", "fp4", queries=128))
    yield from (attention(1024, 512, True), attention(768, 512, True), attention(256, 256, True))
    yield from (attention(512, 512, False), attention(128, 128, False))
    yield from (key_sets(512, "v4", "v4.1_fp4"), key_sets(768, None, None))
    yield from (shared_keys(size, sparse) for size in (128, 256) for sparse in (False, True))
    yield attention(1024, 512, True, deterministic=True)
    yield shared_keys(128, True, deterministic=True)
    yield from (loss(heads, channels) for heads in (64, 128) for channels in (128, 256))
    yield loss(128, 256, deterministic=True)
    yield from (loss_with_lse(), dense_loss(128, 128, 128), dense_loss(128, 256, 576))


@functools.cache
def kernel_names():
    """The Triton functions that are launched, and not just called by others."""
    modules = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    members = (x for each in modules for x in vars(importlib.import_module(each.name)).values())
    return {x.__name__ for x in members if "tl.program_id" in getattr(x, "src", "")}


@pytest.fixture
def compiled(monkeypatch):
    """What jax-triton compiles from here on."""
    from jax_triton import triton_lib

    results, compile = [], triton_lib.compile_ttir_inplace

    def record(*arguments):
        results.append(compile(*arguments))
        return results[-1]

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", record)
    jax.clear_caches()
    return results


@pytest.fixture
def products(monkeypatch):
    """For each matrix product on `mma`, the terms in its sum and those that four threads hold.

    If they hold more than there are, some are copies, and Triton adds those too.
    """
    from triton.backends.nvidia.compiler import CUDABackend

    found, lay_out = [], CUDABackend.make_ttgir
    left_operand = re.compile(r"tt\.dot .*? : tensor<(?:\d+x)+(\d+)x[a-z][^*]*kWidth = (\d+)")

    def record(*arguments):
        module = lay_out(*arguments)
        found.extend((int(n), 4 * int(width)) for n, width in left_operand.findall(str(module)))
        return module

    monkeypatch.setattr(CUDABackend, "make_ttgir", staticmethod(record))
    return found


def assert_each_term_counts_once(products):
    assert products
    assert [(terms, held) for terms, held in products if held > terms] == []


def covering_every_instruction(programs):
    """Leaves out each program whose instructions all occur in shorter ones."""
    seen = set()
    for ptx in sorted(programs, key=len):
        code = re.sub(r"//.*|\.file.*", "", ptx)
        instructions = set(re.findall(r"(?<![\w.%$])[a-z]\w*(?:\.[\w:]+)+", code))
        if instructions - seen:
            seen |= instructions
            yield ptx


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_fits_the_chip(capability, compiled, products, monkeypatch, tmp_path):
    from triton.backends.nvidia.compiler import get_ptxas

    monkeypatch.setattr(gpu, "_ASSUMED_CAPABILITY", capability)
    for call, *operands in largest_calls(capability):
        jax.jit(call).trace(*operands).lower(lowering_platforms=("cuda",))

    needs_fp8 = {"unpack_vectors"} if capability < 89 else set()
    assert {each.name for each in compiled} >= kernel_names() - needs_fp8
    sizes = [(each.name, each.shared_mem_bytes) for each in compiled]
    assert [each for each in sizes if each[1] > SHARED_BYTES[capability]] == []
    assert_each_term_counts_once(products)
    # The assembler knows which instructions a chip and a PTX version have.
    for ptx in covering_every_instruction(each.binary for each in compiled):
        (tmp_path / "kernel.ptx").write_text(ptx)
        target = re.search(rf"\.target (sm_{capability}a?)\b", ptx)[1]
        command = [get_ptxas(capability).path, "-O0", f"-arch={target}", "kernel.ptx"]
        subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.parametrize("capability", [89, 90])
def test_small_tiles_of_fp4_count_each_term_once(capability, compiled, products, monkeypatch):
    monkeypatch.setattr(gpu, "_ASSUMED_CAPABILITY", capability)
    calls = [key_sets(512, "v4.1", "v4.1_fp4", heads=heads) for heads in (1, 64)]
    keys = PagedKeys(vectors("fp4", 64, 16, 32), array(64, dtype=jnp.int32))
    for format in ("fp4", BF16, F32):
        operands = vectors(format, 1, 4, 32), keys, array(1, 4)
        calls.append((partial(jax_dsa.indexer_scores, ends=99, **TRITON), *operands))
    for call, *operands in calls:
        jax.jit(call).trace(*operands).lower(lowering_platforms=("cuda",))

    assert_each_term_counts_once(products)
    assert max(each.shared_mem_bytes for each in compiled) <= SHARED_BYTES[capability]
