"""Each page's Python samples run, in order, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest

import jax_dsa
import jax_dsa.nnx
from tests.layers import build
from tests.test_checkpoints import V32, published, save

ROOT = Path(__file__).parent.parent
pages = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


def save_tiny_model(folder):
    folder.mkdir()
    sizes = {"hidden_size": 16, "q_lora_rank": 8, "num_attention_heads": 1, "index_n_heads": 1}
    (folder / "config.json").write_text(json.dumps(V32 | sizes))
    config = jax_dsa.nnx.load_config(folder, 3)
    layer = build(jax_dsa.nnx.SparseAttention, config.attention, config.indexer)
    save(folder / "model.safetensors", published(layer))


@pages
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "layers.md":
        save_tiny_model(tmp_path / "DeepSeek-V3.2")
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
