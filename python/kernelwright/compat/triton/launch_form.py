"""How a compiled kernel is launched, for a launcher of our own."""

import re
from typing import Any, NamedTuple

_MOST_SCRATCH_POINTERS = 2  # which follow the kernel's own parameters
_WARP = 32


class LaunchForm(NamedTuple):
    threads: int
    shared_bytes: int
    overlaps: bool
    types: list[str]  # of each argument, as "*fp32", "i64" or "constexpr"
    null_pointers: int


def launch_form(kernel: Any) -> LaunchForm | None:
    """None if it needs more than that says: scratch memory, a cluster, or a parameter that is not in its signature."""
    about, types = kernel.metadata, list(kernel.src.signature.values())
    entry = re.search(r"\.entry\b[^(]*\(([^)]*)\)", kernel.asm.get("ptx", ""))
    needs = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "instrumentation_mode")
    if entry is None or about.num_ctas != 1 or any(getattr(about, name) for name in needs):
        return None
    further = entry[1].count(".param") - sum(it != "constexpr" for it in types)
    if not 0 <= further <= _MOST_SCRATCH_POINTERS or not all(isinstance(it, str) for it in types):
        return None
    return LaunchForm(_WARP * about.num_warps, about.shared, bool(about.launch_pdl), types, further)
