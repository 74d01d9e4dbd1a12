"""Applying a function of one item to arrays with any number of leading axes."""

from collections.abc import Callable
from typing import Any

import jax


def over_leading_axes(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """`function` mapped over the first `count` axes of every argument."""
    for _ in range(count):
        function = jax.vmap(function)
    return function
