"""Records a call as one CUDA graph."""

import _thread
from collections.abc import Callable, Sequence
from typing import Any

import torch


class CudaGraphs:
    """One module's graphs share their memory, so they run one after the other. Results are copied out of it.

    An argument is read where it lies if it is overwritten, or has not been seen to move. Any other is copied in.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, _thread.allocate_lock()
        self.stream, self.side_stream = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        self.latest: torch.cuda.CUDAGraph | None = None
        self.moved: set[int] = set()
        self.spare_bytes = torch.cuda.get_device_properties(device).total_memory // 16

    @staticmethod
    def key_of(arguments: list[torch.Tensor], overwritten: int) -> Any:
        return tuple((it.data_ptr(), it.stride()) for it in arguments[:overwritten]) if overwritten else ()

    def record(self, launch: Any, module: Any, arguments: list[Any], sizes: Sequence[int], stayed: list[bool]) -> Any:
        """Nothing runs. The first graph is always recorded, and others until they take a sixteenth of the memory."""
        stays = [has_stayed and i not in self.moved for i, has_stayed in enumerate(stayed)]
        places = {i: (it.data_ptr(), it.stride()) for i, it in enumerate(arguments) if stays[i]}
        if self.spare_bytes < 0:
            return None
        graph, pool = torch.cuda.CUDAGraph(), self.latest.pool() if self.latest else None
        if pool is None:  # later, that would move the caller's next tensors, which would need another recording
            torch.cuda.empty_cache()
        self.side_stream.wait_stream(torch.cuda.current_stream(self.device))  # beginning resets the generator's state
        with self.lock, torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self.side_stream):
            before = torch.cuda.memory_reserved()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                copies = {i: it.new_empty(it.shape) for i, it in enumerate(arguments) if not stays[i]}
                results = launch(module, self.device, *(copies.get(i, it) for i, it in enumerate(arguments)), *sizes)
            finally:
                graph.capture_end()
        torch.cuda.current_stream(self.device).wait_stream(self.side_stream)
        self.spare_bytes -= torch.cuda.memory_reserved() - before if self.latest else 0
        self.latest = graph
        return self.replayer(graph, places, copies, results)

    def replayer(self, graph: Any, places: dict[int, Any], copies: dict[int, Any], results: Any) -> Callable[..., Any]:
        def run(arguments: list[torch.Tensor]) -> Any:
            moved = [i for i, place in places.items() if (arguments[i].data_ptr(), arguments[i].stride()) != place]
            if moved or torch.cuda.is_current_stream_capturing():
                self.moved.update(moved)
                return None
            with self.lock:
                if torch._C._cuda_getCurrentRawStream(self.device.index) != self.stream.cuda_stream:
                    earlier, self.stream = self.stream, torch.cuda.current_stream(self.device)
                    self.stream.wait_stream(earlier)
                for i, copy in copies.items():
                    copy.copy_(arguments[i])
                graph.replay()
                return [result.clone() for result in results]

        return run
