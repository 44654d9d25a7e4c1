"""The code and links of the README and docs/, and the examples in docstrings."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

import shunter

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
INDEX = ROOT / "docs/index.md"
WITH_EXAMPLES = [
    ".".join(("shunter", *path.relative_to(ROOT).with_suffix("").parts))
    for folder in ("runtime", "layers", "launch")
    for path in sorted(ROOT.glob(f"{folder}/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


def code_of(page):
    """The page with all but its `python` blocks blanked, so that a traceback gives the page's line."""
    lines, inside = [], False
    for line in page.read_text("utf-8").splitlines():
        lines.append(line if inside and line != "```" else "")
        inside = line == "```python" or (inside and line != "```")
    return "\n".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p).strip()], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), str(page), "exec"), {"__name__": page.stem})


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_of_a_module_hold(name, tmp_path, monkeypatch):
    import jax
    from flax import linen, nnx

    monkeypatch.chdir(tmp_path)
    known = {"shunter": shunter, "jax": jax, "jnp": jax.numpy, "nnx": nnx, "nn": linen}
    module = importlib.import_module(name)
    results = doctest.testmod(module, globs=known | vars(module), optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_index_lists_every_page():
    listed = {INDEX.parent / target for target in re.findall(r"\]\(([^)#]+)\)", INDEX.read_text("utf-8"))}
    assert set(ROOT.glob("docs/**/*.md")) - listed == {INDEX}


def test_the_pages_that_the_source_names_exist():
    sources = [path for folder in ("runtime", "layers", "launch") for path in ROOT.glob(f"{folder}/**/*.py")]
    named = {page for path in sources for page in re.findall(r"docs/[\w/]+\.md", path.read_text("utf-8"))}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_reference_lists_every_public_name():
    modules = {name: getattr(shunter, name) for name in ("ops", "nnx", "linen", "host")}
    public = {name for name in shunter.__all__ if name not in modules}
    public |= {
        f"{prefix}.{name}" for prefix, module in modules.items() for name in dir(module) if name[0] != "_"
    }
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/reference/api.md").read_text("utf-8"), re.MULTILINE)
    assert {name for row in rows for name in re.findall(r"`([\w.]+)", row)} == public
