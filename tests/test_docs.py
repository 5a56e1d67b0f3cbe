"""The manual's samples run, its links lead somewhere, and its reference is current and whole."""

import dataclasses
import inspect
import json
import logging
import re
from pathlib import Path

import pytest

import jax_dsa
import jax_dsa.nnx
from benchmarks.__main__ import SUITES
from docs import generate
from tests.nnx.test_checkpoints import V32, published, save
from tests.support.layers import build

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
DESIGN_NOTES = sorted(ROOT.glob("ffi/csrc/**/README.md"))
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def read(page):
    return page.read_text(encoding="utf-8")


def save_tiny_model(folder):
    folder.mkdir()
    sizes = {"hidden_size": 16, "q_lora_rank": 8, "num_attention_heads": 1, "index_n_heads": 1}
    (folder / "config.json").write_text(json.dumps(V32 | sizes))
    config = jax_dsa.nnx.load_config(folder, 3)
    layer = build(jax_dsa.nnx.SparseAttention, config.attention, config.indexer)
    save(folder / "model.safetensors", published(layer))


@each_of([page for page in PAGES if SAMPLE.search(read(page))])
def test_samples_run_in_order(page, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.NOTSET, "jax_dsa")  # This restores the level, which a sample changes.
    text, namespace = read(page), {"__name__": page.stem}
    if "load_weights(" in text:
        save_tiny_model(tmp_path / "DeepSeek-V3.2")
    for sample in SAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, sample.start(1))
        exec(compile(lines_before + sample[1], page, "exec"), namespace)
    for shown in re.findall(r"^```text\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        assert " ".join(shown.split()) in caplog.messages


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link into the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_of(PAGES + DESIGN_NOTES)
def test_links_lead_somewhere(page):
    def leads_somewhere(path, anchor):
        return path.exists() and (not anchor or anchor in anchors(path))

    assert [link for link in links(page) if not leads_somewhere(*link)] == []


def test_every_page_is_linked():
    linked = {path for page in PAGES for path, _ in links(page) if path != page}
    assert [page for page in PAGES + DESIGN_NOTES if page.resolve() not in linked] == []


def test_the_guide_is_short():
    assert sum(len(read(page).split()) for page in ROOT.glob("docs/guide/*.md")) < 6000


def test_every_benchmark_suite_has_its_tables():
    assert {page.stem for page in ROOT.glob("docs/performance/tables/*.md")} == set(SUITES)


@pytest.mark.parametrize("name", generate.PAGES)
def test_generated_pages_are_current(name):
    is_current = read(generate.REFERENCE / name) == generate.PAGES[name]()
    assert is_current, "run `python -m docs.generate`"


def public_objects():
    """Each one with its page and its heading, found by import and not from the source."""
    modules = (jax_dsa, "api.md", ""), (jax_dsa.ffi, "api.md", "ffi."), (jax_dsa.nnx, "nnx.md", "")
    for module, page, prefix in modules:
        for name in module.__all__:
            value = getattr(module, name)
            yield pytest.param(page, prefix + name, value, id=prefix + name)
            for member, x in vars(value).items() if inspect.isclass(value) else ():
                is_public = not member.startswith("_") or member == "__call__"
                if is_public and (inspect.isfunction(x) or isinstance(x, property)):
                    yield pytest.param(page, f"{name}.{member}", x, id=f"{name}.{member}")


def arguments_of(value):
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if hasattr(value, "_fields"):
        return list(value._fields)
    function = value.__init__ if inspect.isclass(value) else value
    names = inspect.signature(function).parameters if callable(function) else ()
    return [name for name in names if name != "self"]


@pytest.mark.parametrize(("page", "name", "value"), list(public_objects()))
def test_the_reference_describes_every_name_and_argument(page, name, value):
    sections = re.split(r"^#+ `(.*)`\n", prose(generate.REFERENCE / page), flags=re.MULTILINE)
    section = dict(zip(sections[1::2], sections[2::2], strict=True))[name]
    assert section.strip()
    assert re.findall(r"^\| `([a-z_0-9]+)` \| \S", section, re.MULTILINE) == arguments_of(value)
