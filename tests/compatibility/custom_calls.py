"""Reads the FFI calls in an export: what feeds each operand, and what each result feeds."""

from collections import defaultdict

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from tests.compatibility.stored import by_path

_INDEXER = "q q_scales weights keys key_scales page_table starts ends"

# The operands and the results of each target, in order, under the names that its handler uses.
FORMATS = {
    "jax_dsa_top_k_v1": ("scores starts ends offsets", "values indices scratch"),
    "jax_dsa_indexer_scores_v1": (f"{_INDEXER} first_entry", "scores"),
    "jax_dsa_indexer_top_k_v1": (
        f"{_INDEXER} offsets earlier_scores earlier_indices",
        "scores indices",
    ),
    "jax_dsa_decode_v1": (
        "q q_scales keys key_scales weights starts ends offsets page_table blocks first_entry",
        "values indices scores scratch",
    ),
    "jax_dsa_sparse_mla_v1": ("q kv indices lengths sinks", "out lse split_out split_lse"),
    "jax_dsa_sparse_mla_backward_v1": ("q kv indices lengths d_out lse kept d_common", "d_q d_kv"),
}


def describe(exported):
    """Each call of one of our targets. Sizes are left out, since tuning may change them."""
    (operands,), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    names = list(by_path(operands))
    with mlir.make_ir_context():
        flow = _Flow(ir.Module.parse(exported.mlir_module()))
        outputs = flow.through_function("main", [{names[i]} for i in exported.module_kept_var_idx])
        return [_described(op, sources, outputs) for op, sources in flow.calls.items()]


def _described(op, sources, outputs):
    target = op.attributes["call_target_name"].value
    operand_names, result_names = (names.split() for names in FORMATS[target])
    operands = [
        f"{name}: {_type(value)} from [{', '.join(sorted(origins))}]"
        for name, value, origins in zip(operand_names, op.operands, sources, strict=True)
    ]
    results = [
        f"{name}: {_type(value)} to outputs "
        f"{[i for i, origins in enumerate(outputs) if f'{target}.{name}' in origins]}"
        for name, value in zip(result_names, op.results, strict=True)
    ]
    config = next(
        op.attributes[name]
        for name in ("mhlo.backend_config", "backend_config")
        if name in op.attributes
    )
    attributes = {each.name: str(each.attr) for each in config}
    return {"target": target, "operands": operands, "results": results, "attributes": attributes}


def _type(value):
    tensor = ir.RankedTensorType(value.type)
    return f"{'empty ' * (0 in tensor.shape)}{tensor.element_type} of rank {tensor.rank}"


class _Flow:
    """Follows each value back to the export's arguments, or to the results of our targets."""

    def __init__(self, module):
        self.module, self.calls = module, {}

    def through_function(self, name, arguments):
        function = ir.SymbolTable(self.module.operation)[name]
        return self._through_block(function.regions[0].blocks[0], arguments, defaultdict(set))

    def _through_block(self, block, arguments, origins):
        origins.update(zip(block.arguments, arguments, strict=True))
        *body, end = (op.operation for op in block.operations)
        for op in body:
            results = self._through_op(op, [origins[x] for x in op.operands], origins)
            origins.update(zip(op.results, results, strict=True))
        return [origins[x] for x in end.operands]

    def _through_op(self, op, sources, origins):
        if op.name == "func.call":
            return self.through_function(op.attributes["callee"].value, sources)
        if op.name == "stablehlo.while":
            while True:
                carried = self._through_block(op.regions[1].blocks[0], sources, origins)
                if all(map(set.issubset, carried, sources)):
                    return sources
                sources = list(map(set.union, sources, carried))
        if op.name == "stablehlo.custom_call":
            target = op.attributes["call_target_name"].value
            if target.startswith("jax_dsa"):
                self.calls[op] = sources
                return [{f"{target}.{name}"} for name in FORMATS[target][1].split()]
        return [set().union(*sources)] * len(op.results)
