"""Computes products with views in as few calls of the kernel as possible."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from jaxquant._weights.views.base import Product, Terms, View


def terms_of(product: Product) -> Terms | None:
    """Returns the terms of a product. One with an array in place of a view needs no kernel."""
    if isinstance(product.view, View):
        return product.view.terms(product)
    return Terms([], lambda _: in_float(product))


def in_float(product: Product) -> jax.Array:
    """Computes a product whose view is an array."""
    batch, axes = range(product.batch), range(product.batch, product.batch + product.contracted)
    dimensions = ([axis + product.free for axis in axes], axes), (batch, batch)
    rows, floats = (array.astype(product.dtype) for array in (product.rows, product.view))
    return jax.lax.dot_general(rows, floats, dimensions)


def compute(all_terms: Sequence[Terms]) -> list[jax.Array]:
    """Returns each product's result. Terms with the same rows and form are multiplied together."""
    groups = collections.defaultdict[Hashable, list[Product]](list)
    for product in (product for terms in all_terms for product in terms.products):
        groups[id(product.rows), product.view.kernel_form(product)].append(product)
    results: dict[int, Any] = {}
    for group in groups.values():
        results.update(zip(map(id, group), group[0].view.multiply(group), strict=True))
    return [terms.combine([results[id(x)] for x in terms.products]) for terms in all_terms]
