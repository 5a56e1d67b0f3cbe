"""Runs the Triton implementations on the CPU, by calling back into Triton's interpreter."""

import importlib
import pkgutil
import threading
import types

import jax
import jax_triton
import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from jax_dsa import kernels
from jax_dsa._core.row_op import primitive
from jax_dsa._core.targets import Target
from jax_dsa.kernels.common import toolchain

_PROGRAMS = 3  # Fewer than most calls have tasks, so that the loops over tasks are tested.
_POISON = 0xA5
_NARROW_FLOATS = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}
_FLOATS = {**_NARROW_FLOATS, tl.float16: np.float16, tl.float32: np.float32, tl.float64: np.float64}
_one_at_a_time = threading.Lock()


def install():
    jax_triton.triton_call = _interpreted_call
    toolchain._fault = lambda: None
    _take_the_cpu_for_hopper()
    _convert_floats_exactly(interpreter.InterpreterBuilder)
    libdevice.popc = _count_bits
    interpreter.InterpreterBuilder.create_inline_asm = _permute_bytes
    tl.constexpr.__rmod__ = lambda self, other: tl.constexpr(other % self.value)  # It has none.
    _mend_loop_bounds()
    _count_loops_in_tensors()
    _mend_comparisons(interpreter.InterpreterBuilder)
    _speed_up_sorting(interpreter.ReduceOps)


def _take_the_cpu_for_hopper():
    """Only for calls that name Triton, so that the default stays the reference."""
    run_first_fit = primitive.run_first_fit

    def run(op, routes, implementation, target, *call):
        target = Target.on("cuda") if implementation == "triton" else target
        return run_first_fit(op, routes, implementation, target, *call)

    primitive.run_first_fit = run


def _interpreted_call(*, kernel, grid, out_type, input_output_aliases, **arguments):
    arrays = {name: x for name, x in arguments.items() if isinstance(x, jax.Array)}
    outputs = [name for name in kernel.arg_names if name not in arguments]
    operands = [name for name in kernel.arg_names if arguments.get(name) is not None]
    for operand, output in input_output_aliases.items():
        outputs.insert(output, operands[operand])

    def run(arrays):
        buffers = {name: np.array(x, order="C") for name, x in arrays.items()}
        for name, like in zip(outputs, out_type, strict=True):
            if name not in buffers:
                buffers[name] = np.empty(like.shape, like.dtype)
                buffers[name].reshape(-1).view(np.uint8)[:] = _POISON
        pointers = {name: _pointer(x) for name, x in buffers.items()}
        with _one_at_a_time, np.errstate(all="ignore"):
            kernel[(min(grid, _PROGRAMS),)](**arguments | pointers)
        return [buffers[name] for name in outputs]

    return jax.pure_callback(run, list(out_type), arrays)


def _pointer(x):
    kind = tl.pointer_type(
        tl.str_to_ty(jax_triton.triton_lib._JAX_TO_TRITON_TYPE_MAP[x.dtype], None)
    )
    return tl.tensor(interpreter.TensorHandle(np.array([x.ctypes.data], np.uint64), kind), kind)


def _convert_floats_exactly(builder):
    """The interpreter truncates to bfloat16, multiplies its raw bits, and drops FP8 NaNs."""

    def converted(x, kind):
        values = x.data.view(_FLOATS[x.dtype.scalar]).astype(np.float32).astype(_FLOATS[kind])
        storage = f"u{values.itemsize}" if kind in _NARROW_FLOATS else values.dtype
        return interpreter.TensorHandle(values.view(storage), kind)

    def dot(self, a, b, total, *_):
        product = converted(a, tl.float32).data @ converted(b, tl.float32).data
        return interpreter.TensorHandle(product + total.data, tl.float32)

    def convert(self, x, kind, *_):
        return converted(x, kind.scalar)

    builder.create_dot = dot
    builder.create_fp_to_fp = builder.create_fp_trunc = builder.create_fp_ext = convert
    builder.get_bf16 = lambda self, value: converted(self.get_fp32(value), tl.bfloat16)


def _count_bits(x):
    counts = np.bitwise_count(x.handle.data.view(np.uint32)).astype(np.int32)
    return tl.tensor(interpreter.TensorHandle(counts, tl.int32), x.type)


def _permute_bytes(self, asm, constraints, operands, *_):
    """The one instruction that the kernels write by hand."""
    assert asm.startswith("prmt.b32 "), asm
    low, high, selectors = (x.data.astype(np.uint64) for x in operands)
    result = np.zeros_like(low)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (high << 32 | low) >> 8 * (selector & 7) & 255
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    handle = interpreter.TensorHandle(result.astype(np.uint32), tl.uint32)
    return types.SimpleNamespace(get_result=lambda _: handle)


def _mend_loop_bounds():
    """Triton 3.6 turns them into integers in a way that NumPy no longer allows."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


def _count_loops_in_tensors():
    """A compiled `range` counts in tensors, and the interpreter's in Python's integers."""

    def counted(*bounds, **_):
        if not any(isinstance(bound, tl.tensor) for bound in bounds):
            return range(*bounds)  # The launchers in the same module use it too.
        return (tl.full([], count, tl.int32) for count in range(*bounds))

    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name).range = counted
    patch = interpreter._patch_lang_core

    def mended(lang, scope):
        patch(lang, scope)
        scope.set_attr(lang, "range", counted)

    interpreter._patch_lang_core = mended


def _mend_comparisons(builder):
    """The interpreter gives a comparison its operands' type, which shows once it is broadcast."""
    apply = builder.binary_op

    def mended(self, *arguments):
        result = apply(self, *arguments)
        return (
            interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        )

    builder.binary_op = mended


def _speed_up_sorting(reduction):
    """The sort is made of XOR reductions, which the interpreter does one element at a time."""
    apply = reduction.apply_impl

    def vectorized(self, operands):
        if self.combine_fn != tl.standard._xor_combine:
            return apply(self, operands)
        (x,) = operands
        result = np.bitwise_xor.reduce(x.handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(result, x.dtype)

    reduction.apply_impl = vectorized
