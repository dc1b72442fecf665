"""Kernels that Triton's ptxas is known to get wrong."""

import re
from typing import Any

_SUM_WITH_ZERO = re.compile(r"VIADD\.16x2 \S+ \S+ 0x0\b")

FAULT = "ptxas has dropped the constant of its packed 16-bit sum"


def is_misassembled(kernel: Any) -> bool:
    """From Hopper on, LLVM pairs small index sums as `add.s16x2`. ptxas 12.8 to 13.0 may add zero for a constant.

    https://github.com/triton-lang/triton/issues/11581
    """
    return "add.s16x2" in kernel.asm["ptx"] and bool(_SUM_WITH_ZERO.search(kernel.asm["sass"]))
