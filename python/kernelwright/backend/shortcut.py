"""Lets a replayed graph skip AOTAutograd's wrappers, which take as long as all the rest of its call."""

import operator
from collections.abc import Callable
from typing import Any

from kernelwright.backend.replay import Replay


def _are_same(these: Any, those: Any) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def with_shortcut(wrapped: Callable[..., Any], replay: Replay) -> Callable[..., Any]:
    """What the wrappers do is fixed when they are made. If they have once handed on the very arguments and results,
    they only mark the overwritten tensors, as a replay does too.
    """
    hands_on: bool | None = None

    def call(*arguments: Any) -> Any:
        nonlocal hands_on
        if hands_on and (results := replay.replayed(arguments)) is not None:
            return results
        if hands_on is not None or not replay.is_wanted:
            return wrapped(*arguments)
        with replay.noting_calls() as inner:
            results = wrapped(*arguments)
        hands_on = len(inner) == 1 and _are_same(inner[0][0], arguments) and _are_same(inner[0][1], results)
        return results

    return call
