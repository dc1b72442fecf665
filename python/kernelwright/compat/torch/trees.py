"""Nested tuples, lists and dicts of tensors."""

from torch.utils._pytree import (
    TreeSpec,
    keystr,
    tree_any,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "IN_EMITTED_CODE",
    "TreeSpec",
    "keystr",
    "tree_any",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

# Where a file that imports only torch finds these functions.
IN_EMITTED_CODE = "torch.utils._pytree"
