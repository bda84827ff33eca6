"""Imports point one way, and a package is entered only through its `__init__`."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each part may import those before it.
ORDER = """_compat _numerics noise _continuation rules _correction _running _transform _averaging
    schedules losses streaming _data _deconvolution _evaluation bounds _train _inference""".split()
STRANGERS = [("noise", "_continuation"), ("_continuation", "noise")]
MODULES = {
    path.relative_to(ROOT).with_suffix("").parts[1:]: path
    for path in ROOT.glob("ccsgd_jax/**/*.py")
}


def imports(module):
    """The module, or the package's `__init__`, that each import names, and the imported name."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("ccsgd_jax") for alias in node.names)
        if not isinstance(node, ast.ImportFrom):
            continue
        named = tuple(node.module.split(".")) if node.module else ()
        if not node.level and named[0] != "ccsgd_jax":
            continue
        source = module[: -node.level] + named if node.level else named[1:]
        for alias in node.names:
            options = [(*source, alias.name), source]
            options = [path for stem in options for path in (stem, (*stem, "__init__"))]
            yield next(path for path in options if path in MODULES), alias.name


@pytest.mark.parametrize("module", sorted(set(MODULES) - {("__init__",)}), ids=".".join)
def test_imports(module):
    for target, name in imports(module):
        assert ORDER.index(target[0]) <= ORDER.index(module[0])
        assert (module[0], target[0]) not in STRANGERS
        in_reach = target[:-1] == module[: len(target) - 1]  # its own package, or one around it
        assert in_reach or target[-1] == "__init__"
        assert not name.startswith("_") or target[:-1] == module[:-1]


def test_there_is_no_cycle():
    graph = {module: {target for target, _ in imports(module)} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_one_module_imports_what_a_library_keeps_private():
    for module, path in MODULES.items():
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        sources = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        assert module == ("_compat",) or not any("._src" in source for source in sources)
