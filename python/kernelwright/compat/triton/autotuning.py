"""Makes Triton's autotuner take the configuration that is asked for. Which is fastest can change from run to run."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from triton.runtime.autotuner import Autotuner

from kernelwright.compat.triton.offline import SKIPPED_BY_AUTOTUNING


@contextlib.contextmanager
def taking(number: int | None) -> Iterator[list[tuple[int, str]]]:
    """Gives, for each autotuned launch, how many configurations it has and which it took. None leaves it the choice."""
    run, taken = Autotuner.run, []

    def rank(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        try:
            compiled = tuner.fn.run(*args, **{**kwargs, **config.all_kwargs(), "warmup": True})
            if torch.cuda.is_available():
                compiled._init_handles()  # raises if it needs more than the GPU has
        except SKIPPED_BY_AUTOTUNING:
            return [math.inf]
        return [float(config is not tuner.configs[(number or 0) % len(tuner.configs)])]

    def run_noted(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(tuner, "cache", {}) if number is not None else contextlib.nullcontext():
            result = run(tuner, *args, **kwargs)
        settings = ", ".join(f"{name}={value}" for name, value in tuner.best_config.kwargs.items())
        taken.append((len(tuner.configs), settings or f"num_warps={tuner.best_config.num_warps}"))
        return result

    ranking = contextlib.nullcontext() if number is None else mock.patch.object(Autotuner, "_bench", rank)
    with mock.patch.object(Autotuner, "run", run_noted), ranking:
        yield taken
