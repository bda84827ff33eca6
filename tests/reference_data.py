"""Third-party data sets, which are not distributed with the project."""

from pathlib import Path

import pandas as pd
import pytest

FOLDER = Path(__file__).parents[2] / "shared" / "data"


def load(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"the third-party data set {name} is not available")
    return pd.read_csv(FOLDER / name)
