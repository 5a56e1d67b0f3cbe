"""Launchers and handlers both keep each FFI target's stored format. No GPU is needed to tell."""

import pytest

from tests.compatibility import stored
from tests.compatibility.calls import CALLS, STATIC_CUDA_CALLS
from tests.compatibility.custom_calls import FORMATS, describe
from tests.compatibility.handlers import Handler, handlers_of

STORED = stored.read_json("custom_calls")


@pytest.mark.parametrize("name", STATIC_CUDA_CALLS)
def test_the_launcher_makes_the_stored_calls(name):
    assert describe(CALLS[name].export("native", "cuda")) == STORED[name]


def stored_calls(target):
    return [call for calls in STORED.values() for call in calls if call["target"] == target]


@pytest.mark.parametrize("target", FORMATS)
def test_no_two_operands_could_swap_unnoticed(target):
    in_each_call = [
        [x.partition(": ")[2] for x in call["operands"]] for call in stored_calls(target)
    ]
    assert len(set(zip(*in_each_call, strict=True))) == len(FORMATS[target][0].split())


@pytest.mark.parametrize("target", FORMATS)
def test_the_handler_takes_them_in_that_order(target):
    operands, results = (names.split() for names in FORMATS[target])
    expected = Handler(operands, results, sorted(stored_calls(target)[0]["attributes"]))
    platforms = ("cpu", "cuda") if target == "jax_dsa_top_k_v1" else ("cuda",)
    assert handlers_of(target) == dict.fromkeys(platforms, expected)
