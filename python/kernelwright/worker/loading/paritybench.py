"""Stands in for `_paritybench_helpers`, which tasks in KernelBook's dialect import."""

from collections.abc import Callable
from typing import Any

import torch


class _Config(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _mock_config(**values: Any) -> _Config:
    return _Config(values)


def _mock_layer(in_features: int | None = None, out_features: int | None = None, *_: Any, **__: Any) -> torch.nn.Module:
    if in_features and out_features:
        return torch.nn.Linear(in_features, out_features)
    return torch.nn.ReLU()


def _fails_compile() -> Callable[[Any], Any]:
    return lambda test: test


class _paritybench_base:
    """The base of the tests that some rows carry along."""
