"""Reads the handlers' parameters from their C++ sources, wherever in the package those are."""

import re
from pathlib import Path
from typing import NamedTuple

import jax_dsa.ffi


class Handler(NamedTuple):
    operands: list[str]
    results: list[str]
    attributes: list[str]


def handlers_of(target):
    """By platform."""
    symbol = target.title().replace("_", "")
    definition = re.compile(rf"HANDLER_SYMBOL\(\s*{symbol},\s*(?:\w+<)?(\w+)>?,([^;]*);")
    found = {}
    for suffix, platform in (("cc", "cpu"), ("cu", "cuda")):
        for path in Path(jax_dsa.ffi.__file__).parent.rglob(f"*.{suffix}"):
            source = path.read_text(encoding="utf-8")
            if match := definition.search(source):
                found[platform] = _handler(source, *match.groups())
    return found


def _handler(source, function, binding):
    attributes = re.findall(r'\.Attr<\w+>\("(\w+)"\)', binding)
    names = []
    for name in _declared(re.search(rf"ffi::\w+ {function}\(([^)]*)\)", source)[1]):
        if name == "inputs":  # The indexer's handlers take their common operands as one struct.
            names += _declared(re.search(r"struct Inputs \{([^(]*);", _indexer_inputs())[1])
        else:
            names.append(name)
    names = [name for name in names if name not in ("stream", "device", "pool")]
    first_attribute = len(names) - len(attributes)
    first_result = first_attribute - binding.count(".Ret<")
    assert names[first_attribute:] == attributes
    return Handler(names[:first_result], names[first_result:first_attribute], attributes)


def _indexer_inputs():
    return next(Path(jax_dsa.ffi.__file__).parent.rglob("inputs.cuh")).read_text(encoding="utf-8")


def _declared(declarations):
    return [re.findall(r"\w+", each)[-1] for each in re.split("[,;]", declarations)]
