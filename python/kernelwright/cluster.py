"""Stations on a Ray cluster: one actor for each GPU, or for each node if the cluster has no GPU."""

import contextlib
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
_PATIENCE_S = 120  # for a node to join a cluster that has none, or for a GPU that another program holds
_SILENCE_S = 10  # after which the wait is reported


def _say(news: str) -> None:
    print(f"kernelwright: {news}", file=sys.stderr, flush=True)


class _WorkersGoneError(Exception):
    pass


class _Station:
    def __init__(self, use_gpu: bool) -> None:
        self.station = _core.Station(sys.executable, use_gpu)
        self.cancellations: dict[int, _core.Cancellation] = {}

    def machine(self) -> str:
        return self.station.machine()

    def run(self, request: str, ticket: int) -> str:
        try:
            return self.station.run(request, self.cancellations.setdefault(ticket, _core.Cancellation()))
        except _core.UserError as error:
            if self.station.has_workers():
                raise
            raise _WorkersGoneError(str(error)) from error
        finally:
            del self.cancellations[ticket]

    def cancel(self, ticket: int) -> None:
        if cancellation := self.cancellations.get(ticket):
            cancellation.set()


@dataclass
class _Member:
    actor: Any
    jobs: int = 0

    def __post_init__(self) -> None:
        self.greeting = self.actor.__ray_ready__.remote()

    def has_started(self) -> bool:
        """Ray starts an actor only when no other program has reserved its GPU."""
        return bool(ray.wait([self.greeting], timeout=0)[0])


class Cluster:
    def __init__(self, address: str, use_gpu: bool) -> None:
        sys.stdout = sys.stderr  # Ray prints its news there, and the command's own output does not go through Python
        handler = signal.getsignal(signal.SIGTERM)
        reminder = threading.Timer(_SILENCE_S, _say, [f"the Ray cluster at {address} has not answered yet"])
        reminder.start()
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise _core.UserError(f"cannot join the Ray cluster at {address}: {error}") from error
        finally:
            reminder.cancel()
        signal.signal(signal.SIGTERM, handler)  # Ray's would run only when the command returned
        self._use_gpu = use_gpu and ray.cluster_resources().get("GPU", 0) > 0
        self._lock = threading.Lock()
        self._members: dict[tuple[str, int], _Member] = {}
        self.machine = self._call("machine")
        self.stations = self._count_stations()

    def run(self, request: str, ticket: int) -> str:
        return self._call("run", request, ticket)

    def cancel(self, ticket: int) -> None:
        for member in list(self._members.values()):
            with contextlib.suppress(Exception):  # what is lost need not be cancelled
                member.actor.cancel.remote(ticket)

    def check(self) -> None:
        self._call("machine")

    def _count_stations(self) -> int:
        greetings = [member.greeting for member in self._members.values()]
        started, waiting = ray.wait(greetings, num_returns=len(greetings), timeout=_SILENCE_S)
        if waiting:
            _say(f"{len(waiting)} of the cluster's {len(greetings)} GPUs are not free; each is used once it is")
        return len(started)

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
        start, has_spoken = time.monotonic(), False
        while True:
            with self._lock:
                self._follow_nodes()
                if started := [member for member in self._members.values() if member.has_started()]:
                    member = min(started, key=lambda member: member.jobs)
                    member.jobs += 1
                    return member
                lack = (
                    "no free GPU: other programs hold them all" if self._members and self._use_gpu else "no node ready"
                )
            if time.monotonic() - start > _PATIENCE_S:
                raise _core.UserError(f"the Ray cluster has {lack}")
            if not has_spoken and time.monotonic() - start > _SILENCE_S:
                has_spoken = True
                _say(f"the Ray cluster has {lack}; waiting up to {_PATIENCE_S} s")
            time.sleep(0.2)

    def _call(self, method: str, *arguments: object) -> str:
        """Runs the method on one actor, and again on another if that one is lost."""
        for _ in range(_MOST_LOSSES):
            member = self._least_busy()
            try:
                return str(ray.get(getattr(member.actor, method).remote(*arguments)))
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, _core.UserError) and method == "run":
                    raise error.cause from None  # the request's own fault
                if not isinstance(error.cause, _core.UserError | _WorkersGoneError):
                    raise
                loss: Exception = error
            except ray.exceptions.RayError as error:
                loss = error
            finally:
                with self._lock:
                    member.jobs -= 1
            with self._lock:
                self._members = {place: other for place, other in self._members.items() if other is not member}
            ray.kill(member.actor)
        raise _core.UserError(f"the Ray cluster keeps losing its actors: {loss}")
