"""Generalised linear models from a formula and a table. Only `_glm` loads without pandas."""
