"""Every example runs."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.whole_program
@pytest.mark.parametrize(
    "example", [e for e in EXAMPLES if e.stem != "quickstart"], ids=lambda e: e.stem
)
def test_example(example, capsys, request):
    if "nnx" in example.stem:
        request.getfixturevalue("nnx")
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
