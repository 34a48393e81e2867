"""Nested tuples, lists and dicts, for a release of PyTorch that has moved its own functions for them."""

from collections.abc import Callable
from typing import Any


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {key: tree_map(function, branch) for key, branch in tree.items()}
    if not isinstance(tree, tuple | list):
        return function(tree)
    return getattr(tree, "_make", type(tree))([tree_map(function, branch) for branch in tree])


def tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(leaves.append, tree)
    return leaves
