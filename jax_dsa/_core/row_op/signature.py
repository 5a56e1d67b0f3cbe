"""The axes of an op's operands and results."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_dsa._core.dims import Dim, Shape

ROWS = "t"

# Operands or results by name. Each is an array, a pytree of arrays of one rank, or None.
type Arrays = Mapping[str, Any]

# For each axis of an array, the name under which it may be split over devices, or None.
type Labels = tuple[str | None, ...]


@dataclass(frozen=True)
class Signature:
    """Names the axes that follow the batch axes of each operand and result.

    The batch axes and the row axis "t" broadcast between operands. An operand with no row axis is
    shared by the rows of its batch entry, and a result with none is a sum over them.

    Attributes:
        operands: Axes by operand name, such as `{"q": "t h d", "keys": "n d"}`.
        results: Axes by result name. Each takes its size from an option or an operand's axis.
        dtypes: Given the operands and options as keywords, the dtype of each result.
        split: The axes, beside the batch axes, along which devices can work on their own.
        unbatched: Operands that have no batch axes, such as a pool of pages, and results that are
            sums over the whole batch, such as its gradient.
        uncopied: Shared operands that routes get with one batch entry if all entries share them,
            even though another shared operand varies.
        summed_by_routes: Split axes that the routes sum over midway, so that the results are whole.
            They get the mesh axes that split these as the option `split_over`.
    """

    operands: Mapping[str, str]
    results: Mapping[str, str]
    dtypes: Callable[..., Mapping[str, DTypeLike]]
    split: tuple[str, ...] = (ROWS,)
    unbatched: tuple[str, ...] = ()
    uncopied: tuple[str, ...] = ()
    summed_by_routes: tuple[str, ...] = ()

    def axes(self, name: str, *, result: bool = False) -> list[str]:
        return (self.results if result else self.operands)[name].split()

    def is_shared(self, name: str, *, result: bool = False) -> bool:
        return ROWS not in self.axes(name, result=result)

    def batch_of(self, name: str, x: Any) -> Shape:
        return x.shape[: x.ndim - len(self.axes(name))]

    def batch_shape(self, operands: Arrays) -> Shape:
        return jnp.broadcast_shapes(*(self.batch_of(name, x) for name, x in leaves(operands)))

    def shared_batch_shape(self, operands: Arrays) -> Shape:
        """The batch shape, with 1 on each axis along which no shared operand varies."""
        shapes = [self.batch_of(name, x) for name, x in leaves(operands) if self.is_shared(name)]
        return jnp.broadcast_shapes((1,) * len(self.batch_shape(operands)), *shapes)

    def sizes(self, operands: Arrays) -> dict[str, Dim]:
        sizes: dict[str, Dim] = {}
        for name, x in leaves(operands):
            for axis, size in zip(reversed(self.axes(name)), reversed(x.shape), strict=False):
                if axis not in sizes or (axis == ROWS and size != 1):
                    sizes[axis] = size
        return sizes

    def result_shape(self, name: str, operands: Arrays, options: Mapping[str, Any]) -> Shape:
        sizes = {**self.sizes(operands), **options}
        core = tuple(sizes[axis] for axis in self.axes(name, result=True))
        if name in self.unbatched:
            return core
        batch = self.shared_batch_shape if self.is_shared(name, result=True) else self.batch_shape
        return (*batch(operands), *core)

    def labels(self, name: str, shape: Shape, *, result: bool = False) -> Labels:
        named = [axis if axis in self.split else None for axis in self.axes(name, result=result)]
        batch = [f"batch{axis}" for axis in range(len(shape) - len(named))]
        labelled = zip([*batch, *named], shape, strict=True)
        return tuple(None if size == 1 else label for label, size in labelled)


def leaves(arrays: Arrays) -> Iterator[tuple[str, Any]]:
    """Each array with its name, in the order in which JAX flattens them."""
    for name in sorted(arrays):
        for x in jax.tree.leaves(arrays[name]):
            yield name, x


def map_leaves(f: Callable[[str, Any], Any], arrays: Arrays) -> dict[str, Any]:
    return jax.tree.map_with_path(lambda path, x: f(path[0].key, x), dict(arrays))
