"""Every Python block of the manual, and every example, runs."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_page(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # keeps the page's line numbers
        exec(compile(padding + block[1], str(page), "exec"), namespace)
    for link in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", text):
        assert (page.parent / link).exists()


@pytest.mark.parametrize(
    "example", [e for e in EXAMPLES if e.stem != "quickstart"], ids=lambda e: e.stem
)
def test_example(example, capsys):
    names = runpy.run_path(str(example), run_name="__main__")
    if example.stem.endswith("_privacy"):
        assert names["errors"]["corrected"] < names["errors"]["naive"] / 2
    output = capsys.readouterr().out
    assert output
    assert not re.search(r"\bnan\b", output)


def test_the_quick_start_recovers_the_truth():
    names = runpy.run_path(str(ROOT / "docs" / "examples" / "quickstart.py"))
    np.testing.assert_allclose(names["corrected"], names["TRUTH"], atol=0.02)
    assert abs(names["naive"] - names["TRUTH"]).min() > 0.05
