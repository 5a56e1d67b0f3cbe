"""Each page's Python samples run, in order, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import jax_dsa
import jax_dsa.nnx

ROOT = Path(__file__).parent.parent
pages = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


@pages
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": page.stem}
    for sample in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        lines_before = "\n" * text.count("\n", 0, sample.start(1))
        exec(compile(lines_before + sample[1], page, "exec"), namespace)


@pages
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    names = jax_dsa.__all__ + jax_dsa.nnx.__all__
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []
