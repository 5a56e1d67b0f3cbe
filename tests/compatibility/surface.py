"""Lists the public names and arguments, and finds what one such list has lost from another."""

import contextlib
import dataclasses
import inspect
import io
import re
import runpy
import sys
from unittest import mock

import jax_dsa
import jax_dsa.ffi
import jax_dsa.nnx

_REQUIRED = "required"
_EITHER = "positional or keyword"


def public_surface():
    surface = {}
    for module in (jax_dsa, jax_dsa.nnx):
        for name in module.__all__:
            surface |= describe(f"{module.__name__}.{name}", getattr(module, name))
    surface |= describe("jax_dsa.ffi.register", jax_dsa.ffi.register)
    surface |= {f"jax_dsa.nnx.PRESETS[{name!r}]": {} for name in jax_dsa.nnx.PRESETS}
    return surface | _command_line()


def describe(name, thing):
    """An entry for the thing, and one for each public member of a class."""
    if not inspect.isclass(thing):
        return {name: {"parameters": _parameters(thing)} if callable(thing) else {}}
    is_tuple = issubclass(thing, tuple)
    entries = {name: {"parameters": _parameters(thing.__new__ if is_tuple else thing.__init__)[1:]}}
    if is_tuple:  # Callers unpack these, so even a new field is a loss.
        entries[name]["tuple"] = list(thing._fields)
    if dataclasses.is_dataclass(thing):
        entries |= {f"{name}.{field.name}": {} for field in dataclasses.fields(thing)}
    package = thing.__module__.partition(".")[0]
    own = [base for base in thing.__mro__ if base.__module__.partition(".")[0] == package]
    for member in sorted({member for base in own for member in vars(base)}):
        if member == "__call__" or not member.startswith("_"):
            entries |= describe(f"{name}.{member}", getattr(thing, member))
    return entries


def losses(old, new):
    """Each way in which a program written against `old` may fail on `new`."""
    found = []
    for name, was in old.items():
        if name not in new or not was.keys() <= new[name].keys():
            found.append(f"{name} is gone")
            continue
        now = new[name]
        found += [
            f"{name} was {value}, and is {now[key]}"
            for key, value in was.items()
            if key != "parameters" and now[key] != value
        ]
        if "parameters" in was:
            found += [
                f"{name}: {x}" for x in _lost_parameters(was["parameters"], now["parameters"])
            ]
    return found


def _lost_parameters(old, new):
    remaining = {each["name"]: (place, each) for place, each in enumerate(new)}
    for place, was in enumerate(old):
        name = was["name"]
        if name not in remaining:
            yield f"{name} is gone"
            continue
        new_place, now = remaining.pop(name)
        if now["kind"] not in (was["kind"], _EITHER):
            yield f"{name} has become {now['kind']}"
        elif "positional" in was["kind"] and new_place != place:
            yield f"{name} has moved"
        if was["default"] not in (_REQUIRED, now["default"]):
            yield f"{name} has another default"
    for name, (_, now) in remaining.items():
        if now["default"] == _REQUIRED and "variadic" not in now["kind"]:
            yield f"{name} is new and required"


def _parameters(function):
    return [
        {"name": each.name, "kind": each.kind.description, "default": _default(each.default)}
        for each in inspect.signature(function).parameters.values()
    ]


def _default(value):
    if value is inspect.Parameter.empty:
        return _REQUIRED
    if inspect.isclass(value):
        return value.__name__
    return "a function" if callable(value) else repr(value)


def _command_line():
    entries = {}
    for command in re.search(r"\{(.*?)\}", _usage())[1].split(","):
        name, usage = f"python -m jax_dsa {command}", _usage(command)
        # What the usage line has outside brackets must be given.
        required, count = usage.partition(f" {command} ")[2], 1
        while count:
            required, count = re.subn(r"\[[^][]*\]", "", required)
        entries[name] = {"requires": required.split()}
        for flag, values in re.findall(r"(--[\w-]+)([^-\]]*)", usage):
            takes = "several values" if "..." in values else "a value" if values else "no value"
            entries[f"{name} {flag}"] = {"takes": takes}
    return entries


def _usage(*command):
    with (
        mock.patch.object(sys, "argv", ["jax_dsa", *command, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("jax_dsa", run_name="__main__")
    return " ".join(output.getvalue().partition("\n\n")[0].split())
