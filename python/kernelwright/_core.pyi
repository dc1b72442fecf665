from typing import Any

class UserError(Exception): ...
class InternalError(Exception): ...

class Chip:
    cores: int
    memory_bytes_per_s: float
    float32_flops: float
    tf32_flops: float
    half_flops: float
    def __init__(self, name: str, /) -> None: ...

class Session:
    def __init__(self, python: str, use_gpu: bool, /) -> None: ...
    def optimize(self, task: tuple[str, str], budget_s: float, verbose: bool, /) -> str: ...
    def judge(
        self,
        task: tuple[str, str],
        candidate: tuple[str, str],
        rules: str,
        precision: str,
        overrides: dict[str, str],
        timeout_s: float,
        allow_library: bool,
        profile: bool,
        chip: str,
        entry_point: str,
        author: str,
        parent: int | None,
    ) -> str: ...

def main(python: str, arguments: list[bytes], /) -> int: ...
def read_source(path: str, /) -> str: ...
def whole_operators() -> list[str]: ...
def graph_text(capture: str, rewritten: bool = True) -> str: ...
def evaluate(capture: str, inputs: list[list[float]], rewritten: bool = True) -> list[list[float]]: ...
def compile_capture(
    capture: str, chip: Chip, decisions: dict[str, str], schedules: dict[str, str]
) -> dict[str, Any]: ...
