"""Calls a candidate many times without running its kernels, which is all that the interpreter has time for.

One that counts its calls, and replays an answer once it seems to be timed, then shows that in the next real call.
"""

import contextlib
import signal
import time
from collections.abc import Callable
from typing import Any

from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.compat.triton.kernels import around_launches
from kernelwright.worker.tensors.operators import ALLOCATORS, Enough, name_of

_BATCH = 12  # so that buffers which take turns end where they began
_MOST_BATCHES = 11
_SECONDS = 0.2


class _Zeroing(TorchDispatchMode):
    """The host may read, as a size or an index, what a kernel should have written."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if name_of(func) in ALLOCATORS else result


def _stop(*_: Any) -> None:
    raise Enough


def idle(call: Callable[[], Any]) -> None:
    """Without its kernels a candidate may raise, or wait for ever."""
    handler, start = signal.signal(signal.SIGVTALRM, _stop), time.process_time()
    try:
        with contextlib.suppress(Exception, Enough), around_launches(lambda *_, **__: None):
            signal.setitimer(signal.ITIMER_VIRTUAL, 10 * _SECONDS)
            with _Zeroing():
                for count in range(_BATCH * _MOST_BATCHES):
                    if count % _BATCH == 0 and time.process_time() - start > _SECONDS:
                        break
                    call()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
