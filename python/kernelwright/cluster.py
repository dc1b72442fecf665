"""Stations on a Ray cluster: one actor for each GPU, or for each node if the cluster has no GPU."""

import logging
import signal
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelwright import _core

_MOST_JOBS = 256  # for one actor; the caller's --jobs is the real limit
_MOST_LOSSES = 5  # a job that outlives this many actors may be what ends them
_PATIENCE_S = 120  # for a node to join a cluster that has none


class _Station:
    def __init__(self, use_gpu: bool) -> None:
        self.station = _core.Station(sys.executable, use_gpu)

    def machine(self) -> str:
        return self.station.machine()

    def run(self, request: str) -> str:
        return self.station.run(request)


@dataclass
class _Member:
    actor: Any
    jobs: int = 0


class Cluster:
    def __init__(self, address: str, use_gpu: bool) -> None:
        sys.stdout = sys.stderr  # Ray prints its news there, and the command's own output does not go through Python
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise _core.UserError(f"cannot join the Ray cluster at {address}: {error}") from error
        signal.signal(signal.SIGTERM, handler)  # Ray's would run only when the command returned
        self._use_gpu = use_gpu and ray.cluster_resources().get("GPU", 0) > 0
        self._lock = threading.Lock()
        self._members: dict[tuple[str, int], _Member] = {}
        self.machine = self._call("machine")
        self.stations = len(self._members)

    def run(self, request: str) -> str:
        return self._call("run", request)

    def _follow_nodes(self) -> None:
        places = [
            (node["NodeID"], number)
            for node in ray.nodes()
            if node["Alive"]
            for number in range(int(node["Resources"].get("GPU", 0)) if self._use_gpu else "CPU" in node["Resources"])
        ]
        self._members = {place: self._members.get(place) or self._start(place[0]) for place in places}

    def _start(self, node: str) -> _Member:
        actor_class: Any = ray.remote(_Station)
        options = actor_class.options(
            num_cpus=0,
            num_gpus=int(self._use_gpu),
            max_concurrency=_MOST_JOBS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        return _Member(options.remote(self._use_gpu))

    def _least_busy(self) -> _Member:
        for _ in range(_PATIENCE_S):
            with self._lock:
                self._follow_nodes()
                if self._members:
                    member = min(self._members.values(), key=lambda member: member.jobs)
                    member.jobs += 1
                    return member
            time.sleep(1)
        raise _core.UserError("the Ray cluster has no node left to judge on")

    def _call(self, method: str, *arguments: str) -> str:
        """Runs the method on one actor, and again on another if that one is lost."""
        for _ in range(_MOST_LOSSES):
            member = self._least_busy()
            try:
                return str(ray.get(getattr(member.actor, method).remote(*arguments)))
            except ray.exceptions.RayTaskError as error:
                if not isinstance(error.cause, _core.UserError):
                    raise
                loss: Exception = error  # its workers have gone
            except ray.exceptions.RayError as error:
                loss = error
            finally:
                with self._lock:
                    member.jobs -= 1
            with self._lock:
                self._members = {place: other for place, other in self._members.items() if other is not member}
            ray.kill(member.actor)
        raise _core.UserError(f"the Ray cluster keeps losing its actors: {loss}")
