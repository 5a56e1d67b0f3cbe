"""Writes the generated pages of the reference: `python -m docs.generate`.

Signatures and docstrings are read from the source, so the pages do not depend on which versions of
JAX and Flax are installed.
"""

import ast
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "docs" / "reference"

_NOTICE = "<!-- Written by `python -m docs.generate`. Edit the docstrings, not this page. -->"
_WIDTH = 100
_COLUMNS = {
    "Args": ("Argument", "Meaning"),
    "Attributes": ("Field", "Meaning"),
    "Raises": ("Raises", "When"),
    "Warns": ("Warns", "When"),
}
_SECTION = re.compile(rf"^({'|'.join([*_COLUMNS, 'Returns'])}):\n((?:(?: .*)?\n)+)", re.MULTILINE)

_API_INTRODUCTION = """\
In shapes, `T` counts queries, `N` keys, `H` heads and `D` channels, and `...` is any number of
batch axes. A *static* argument is a Python value, which cannot be traced.

A wrong shape, dtype or option raises an error while the call is traced, and the message names the
argument. The values in an array never cause a crash, a hang or a write out of bounds.

The rules that several ops share are in [Scoring and selection](selection.md),
[Attention](attention.md), [Formats](formats.md) and [Implementations](implementations.md)."""

_NNX_INTRODUCTION = """\
These names need the `flax` extra. In shapes, `B` counts the rows of a batch and `T` their tokens.
[Layers and caches](layers.md) has the rules for positions and caches, and
[Checkpoints](checkpoints.md) says which files and settings can be loaded."""


@dataclass(frozen=True)
class Entry:
    """A public name, with the statement that defines it."""

    name: str
    node: ast.stmt
    docstring: str


def entries(module: str) -> list[Entry]:
    """The names in a module's `__all__`. Each class is followed by its public methods."""
    names = _find(module, "__all__").node
    assert isinstance(names, ast.Assign)
    found = []
    for name in sorted(ast.literal_eval(names.value), key=str.lower):
        entry = _find(module, name)
        found += [entry, *_methods(entry)]
    return found


def api_page() -> str:
    ffi = [Entry(f"ffi.{e.name}", e.node, e.docstring) for e in entries("jax_dsa.ffi")]
    return _page("jax_dsa", _API_INTRODUCTION, [*entries("jax_dsa"), *ffi])


def nnx_page() -> str:
    return _page("jax_dsa.nnx", _NNX_INTRODUCTION, entries("jax_dsa.nnx"))


def routes_page() -> str:
    from docs.routes_page import page  # Unlike the other pages, it imports JAX.

    return page()


PAGES: dict[str, Callable[[], str]] = {
    "api.md": api_page,
    "nnx.md": nnx_page,
    "routes.md": routes_page,
}


def _find(module: str, name: str) -> Entry:
    """Follows imports to the statement that defines `name`."""
    path = ROOT.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    body = ast.parse(path.read_text(encoding="utf-8")).body
    for node, following in zip(body, [*body[1:], None], strict=True):
        match node:
            case ast.FunctionDef() | ast.ClassDef() if node.name == name:
                return Entry(name, node, ast.get_docstring(node) or "")
            case ast.Assign(targets=[ast.Name(id=target)]) | ast.AnnAssign(ast.Name(id=target)):
                if target == name:
                    return Entry(name, node, _string(following))
            case ast.ImportFrom(module=str(source), names=aliases):
                for alias in aliases:
                    if (alias.asname or alias.name) == name:
                        return _find(source, alias.name)
    raise LookupError(f"{module} does not define {name}")


def _string(node: ast.stmt | None) -> str:
    match node:
        case ast.Expr(ast.Constant(str(text))):
            return text
    return ""


def _methods(entry: Entry) -> Iterator[Entry]:
    for node in entry.node.body if isinstance(entry.node, ast.ClassDef) else ():
        if isinstance(node, ast.FunctionDef) and (node.name[0] != "_" or node.name == "__call__"):
            yield Entry(f"{entry.name}.{node.name}", node, ast.get_docstring(node) or "")


def _page(module: str, introduction: str, found: Sequence[Entry]) -> str:
    index = [
        (f"[`{entry.name}`](#{entry.name.replace('.', '').lower()})", _summary(entry))
        for entry in found
        if not _is_member(entry)
    ]
    parts = [_NOTICE, f"# `{module}`", introduction, _table(("Name", "Summary"), index)]
    for entry in found:
        parts.append(f"{'###' if _is_member(entry) else '##'} `{entry.name}`")
        if signature := _signature(entry):
            parts.append(f"```py\n{signature}\n```")
        parts += _blocks(entry.docstring)
    return "\n\n".join(parts) + "\n"


def _is_member(entry: Entry) -> bool:
    return "." in entry.name and entry.name[0].isupper()


def _summary(entry: Entry) -> str:
    return entry.docstring.partition("\n\n")[0]


def _signature(entry: Entry) -> str | None:
    node = entry.node
    if isinstance(node, ast.ClassDef):
        return _call(entry.name, _constructor(node))
    if not isinstance(node, ast.FunctionDef):
        return None
    result = _source(node.returns) if node.returns else "None"
    if "property" in map(ast.unparse, node.decorator_list):
        return f"{entry.name}: {result}"
    generics = f"[{', '.join(map(_source, node.type_params))}]" if node.type_params else ""
    return _call(entry.name + generics, _parameters(node), f" -> {result}")


def _constructor(node: ast.ClassDef) -> list[str]:
    """The parameters of `__init__`, or else the fields of a dataclass or a named tuple."""
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            return _parameters(member)
    by_keyword = any("kw_only=True" in ast.unparse(each) for each in node.decorator_list)
    fields = [_source(member) for member in node.body if isinstance(member, ast.AnnAssign)]
    return ["*", *fields] if by_keyword else fields


def _parameters(node: ast.FunctionDef) -> list[str]:
    def written(argument: ast.arg, default: ast.expr | None) -> str:
        return _source(argument) + (f" = {_source(default)}" if default else "")

    arguments = node.args
    required: list[ast.expr | None] = [None] * (len(arguments.args) - len(arguments.defaults))
    positional = map(written, arguments.args, required + list(arguments.defaults))
    keywords = list(map(written, arguments.kwonlyargs, arguments.kw_defaults))
    return [each for each in positional if each != "self"] + (["*", *keywords] if keywords else [])


def _call(name: str, parameters: Sequence[str], result: str = "") -> str:
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {each}," for each in parameters), f"){result}"])


def _source(node: ast.AST) -> str:
    """As it is written, but without the names of private modules."""
    return re.sub(r"\b_\w+\.", "", ast.unparse(node)).replace("'", '"')


def _blocks(docstring: str) -> Iterator[str]:
    """The Markdown of a docstring in Google's style."""
    pieces = _SECTION.split(docstring + "\n")
    yield pieces[0].strip()
    for title, indented, prose in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        text = textwrap.dedent(indented).strip()
        if title == "Returns":
            yield f"**Returns:** {text}"
        else:
            items = (item.partition(":") for item in re.split(r"\n(?=\S)", text))
            yield _table(_COLUMNS[title], [(f"`{name}`", meaning) for name, _, meaning in items])
        if prose.strip():
            yield prose.strip()


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(' '.join(cell.split()).replace('|', r'\|') for cell in cells)} |"

    return "\n".join(map(line, [columns, ["---"] * len(columns), *rows]))


def main() -> None:
    for name, page in PAGES.items():
        (REFERENCE / name).write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    main()
