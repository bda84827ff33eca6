"""Generalised linear models from a formula and a table. Only `_glm` loads without pandas."""

from ccsgd_jax._inference._glm._glm import glm
