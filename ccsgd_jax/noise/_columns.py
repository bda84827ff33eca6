"""Laws that treat the columns of the inputs differently."""

import copy
import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._numerics import Labels, axes_of, column_order
from ccsgd_jax.noise._gaussian import Gaussian
from ccsgd_jax.noise._independent import Independent
from ccsgd_jax.noise._law import Law, check_law
from ccsgd_jax.noise._scales import as_real, check_matrix, compose, mix, place_columns
from ccsgd_jax.noise._standard import Component, StandardLaw, Term


def _check_part(law: Any) -> Law:
    if check_law(law).reads_replicates:
        raise ValueError(
            "noise.Replicates describes a whole array. Pass its readings as one array of pytree "
            "inputs, and the other columns as another."
        )
    return law


class LinearMap(Law):
    """Error U = Aε, for sources ε that follow `law`. Its partner is A times theirs.

    Args:
        matrix: A, of shape (d, k) for d features and k sources, or (n, d, k) to differ by row.
        law: the law of the k sources.

    Examples:
        >>> from ccsgd_jax import noise
        >>> shared_offset = noise.LinearMap([[1.0], [2.0]], noise.Uniform(3.0))
        >>> shared_offset.moments(2)[2]
        array([ 3., 12.])
    """

    _children = ("factor", "law")

    def __init__(self, matrix: Any, law: Law) -> None:
        self.law, self.factor = _check_part(law), as_real(matrix, "matrix")
        self._axes = axes_of(matrix)
        if self.factor.ndim < 2:
            raise ValueError(
                f"matrix must have shape (features, sources), but has {self.factor.shape}. For "
                "one source, use matrix[:, None]."
            )

    def matched(self, labels: Labels) -> Law:
        factor, names = self.factor, None
        if self._axes:
            factor = factor[..., column_order(self._axes[-2], labels.columns, "The matrix"), :]
            names = list(self._axes[-1])
        sources = labels._replace(shape=(*labels.shape[:-1], factor.shape[-1]), columns=names)
        law = copy.copy(self)
        law.factor, law.law, law._axes = factor, self.law.matched(sources), ()
        return law

    def components(self, inputs: jax.Array) -> list[Component]:
        shape = np.shape(inputs)
        check_matrix(self.factor.shape, shape)
        sources = jnp.zeros((*shape[:-1], self.factor.shape[-1]))
        return [mix(self.factor, part) for part in self.law.components(sources)]

    def _terms(self, matrix: np.ndarray | None) -> list[Term]:
        return self.law._terms(compose(matrix, self.factor))


class Columns(Law):
    """Independent errors with different laws on different columns (the last axis).

    Args:
        laws: a list with an entry for each column, or a dict from a column's position, or a tuple
            of positions, to its entry. An entry is a law, a Gaussian variance or covariance, or
            None. Columns that are None or left out have no error.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.Columns([noise.Uniform(3.0), None, 4.0]).moments(2)[2]
        array([3., 0., 4.])
        >>> law = noise.Columns({0: noise.TwoPoint(1.0), (2, 3): [[1.0, 0.5], [0.5, 1.0]]})
    """

    _children = ("laws",)
    _static = ("groups", "width", "all_listed")

    def __init__(self, laws: Sequence[Any] | Mapping[Any, Any]) -> None:
        self.all_listed = not isinstance(laws, Mapping)
        if axes := axes_of(laws):
            self._axes, self._entries = axes, np.fromiter(laws, object)
        entries = laws.items() if isinstance(laws, Mapping) else enumerate(laws)
        given = [(_positions(key), entry) for key, entry in entries]
        named = [column for columns, _ in given for column in columns]
        if len(set(named)) < len(named):
            raise ValueError("A column is named twice. For two errors on it, give it law + law.")
        self.width = max(named, default=-1) + 1
        merged = _merge_alike(
            [
                (columns, _check_part(entry if isinstance(entry, Law) else Gaussian(entry)))
                for columns, entry in given
                if entry is not None
            ]
        )
        self.groups = tuple(columns for columns, _ in merged)
        self.laws = tuple(law for _, law in merged)

    def matched(self, labels: Labels) -> Law:
        if self._axes:
            order = column_order(self._axes[0], labels.columns, "noise.Columns")
            return Columns(list(self._entries[order])).matched(labels)

        def of_group(columns: tuple[int, ...]) -> Labels:
            known = labels.columns or ()
            names = [known[j] for j in columns] if max(columns) < len(known) else None
            return labels._replace(shape=(*labels.shape[:-1], len(columns)), columns=names)

        law = copy.copy(self)
        law.laws = tuple(
            p.matched(of_group(c)) for c, p in zip(self.groups, self.laws, strict=True)
        )
        return law

    def components(self, inputs: jax.Array) -> list[Component]:
        shape = np.shape(inputs)
        if not shape or shape[-1] < self.width or (self.all_listed and shape[-1] > self.width):
            raise ValueError(
                f"noise.Columns describes {self.width} columns, but the inputs have shape {shape}. "
                "List one entry for each position on their last axis, with None where it is clean."
            )
        return [
            _placed(part, columns, shape)
            for columns, law in zip(self.groups, self.laws, strict=True)
            for part in law.components(jnp.zeros((*shape[:-1], len(columns))))
        ]

    def _terms(self, matrix: np.ndarray | None) -> list[Term]:
        matrix = np.eye(self.width) if matrix is None else matrix
        return [
            term
            for columns, law in zip(self.groups, self.laws, strict=True)
            for term in law._terms(matrix[..., list(columns)])
        ]


def _positions(key: Any) -> tuple[int, ...]:
    try:
        columns = tuple(map(operator.index, key if isinstance(key, tuple | range) else [key]))
    except TypeError:
        columns = ()
    if not columns or min(columns) < 0:
        raise ValueError(
            f"Name columns by their position from 0, or a tuple of positions, but got {key!r}."
        )
    return columns


def _merge_alike(groups: list[tuple[tuple[int, ...], Law]]) -> list[tuple[tuple[int, ...], Law]]:
    """Joins columns that differ only in scale, so that compile time does not grow with them."""
    scales: dict[StandardLaw, dict[int, float]] = {}
    others = []
    for columns, law in groups:
        simple = law.diagonal if isinstance(law, Gaussian) else law
        scale = simple.scale if isinstance(simple, Independent) else None
        if isinstance(simple, Independent) and isinstance(scale, np.ndarray) and not scale.ndim:
            scales.setdefault(simple.standard, {}).update(dict.fromkeys(columns, float(scale)))
        else:
            others.append((columns, law))
    return others + [
        (tuple(by_column), Independent(standard, np.array(list(by_column.values())), "scale"))
        for standard, by_column in scales.items()
    ]


def _placed(part: Component, columns: tuple[int, ...], shape: tuple[int, ...]) -> Component:
    def spread(variables: jax.Array) -> jax.Array:
        return place_columns(part.spread(variables), columns, shape[-1])

    return dataclasses.replace(part, spread=spread, by_row=part.by_row and len(shape) > 1)
