"""Meshes of eight host devices, or of whatever GPUs there are."""

import math

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

modes = pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])


def make_mesh(mode):
    devices = math.gcd(jax.device_count(), 8)
    shape = min(devices, 2), max(devices // 2, 1)
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh(shape, ("batch", "rows"), (kind, kind))


def sharded(mode, f, operands, in_specs, out_specs):
    """`f` and its operands, spread over a mesh in one of JAX's three ways."""
    mesh = make_mesh(mode)
    if mode == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=True)
    return f, jax.device_put(tuple(operands), tuple(NamedSharding(mesh, s) for s in in_specs))
