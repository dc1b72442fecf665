"""The reference's worker. It draws the inputs, knows the answers, and measures the candidate's outputs against them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from kernelwright.worker.answers import branches, jumps, overwrites, staging
from kernelwright.worker.answers.expectation import Reference, twin_of
from kernelwright.worker.answers.staging import Variation
from kernelwright.worker.answers.trial import Trial
from kernelwright.worker.calling import calls, sizing, stopwatch
from kernelwright.worker.calling.exchange import Exchange, lay_out, size_of, spec_of
from kernelwright.worker.diagnosis import hypotheses, patterns
from kernelwright.worker.loading.task import TaskError, load_task, seed_all
from kernelwright.worker.pretending import pretend_cuda
from kernelwright.worker.process import channel
from kernelwright.worker.tensors import comparison, layouts, variation

_FRESH = {"task": None, "peers": None, "sizes": None, "exchange": None, "seat": 0}
_own = SimpleNamespace(**_FRESH)
_seats: dict[int, dict[str, Any]] = {}
_rounds: dict[Any, torch.Tensor] = {}  # a group has one seed, so its timed calls have the same inputs
_MOST_ROUND_BYTES = 256 << 20
_MOST_VARIED_APART = 8


def start(one_queue: bool) -> None:
    _own.device = calls.start_device(one_queue)


def warm_up() -> None:
    if _own.device == "cpu":
        pretend_cuda.install()
    else:
        stopwatch.stopwatch()
        _load_kernels()


def _load_kernels() -> None:
    """CUDA loads each of PyTorch's kernels at its first use. Now, nobody is waiting."""
    values = torch.rand(1 << 17, device="cuda")
    variation.set_signs(values)
    comparison.count_nonfinite(values)
    comparison.difference(values, 2 * values, [0])
    comparison.excesses([values] * 2, [values] * 2)
    comparison.errors(comparison.sample(values.double(), 0), comparison.sample(values, 0))
    torch.equal(torch.cat([values.long().sum()[None]] * 2), comparison.sample(values.long(), 0, 2))


def forget() -> None:
    calls.forget(_own, _FRESH)


def take_seat(seat: int) -> None:
    """Several judgings of the task may use this worker by turns. Each has a model and shared memory of its own."""
    _seats[_own.seat] = dict(vars(_own))
    common = {name: getattr(_own, name) for name in ("device", "task", "sizes", "peers")}
    vars(_own).clear()
    vars(_own).update(_seats.get(seat, {"exchange": None}), **common, seat=seat)


def prepare(task: dict[str, Any]) -> dict[str, Any]:
    if _own.sizes is None:
        sizes = sizing.measure(load_task(task), _own.device)
        _own.task, _own.sizes = load_task(task), sizes  # the first may now hold fake tensors
    return dict(_own.sizes)


def compile_peers() -> None:
    from kernelwright.worker import peers

    _own.peers = peers.Peers(_own.task, _own.device)


def _make_exchange(slots: int, fixed_shapes: bool) -> None:
    reference = _own.reference = Reference(_own.task, _own.device)
    first = staging.first_draw(reference)
    outputs = [spec_of(*output) for output in first.outputs]
    first.outputs.clear()
    if not (outputs or reference.changed or reference.updated):
        raise TaskError(f"{_own.task.name}: the reference returns no tensor")
    for spec in outputs if not fixed_shapes else []:
        spec["capacity"] = 4 * size_of(spec) + 8 * sum(map(size_of, first.storages))
    state = calls.named_state(reference.model)
    published = {*dict(reference.model.named_buffers()), *reference.updated}
    groups = {
        "inputs": first.storages,
        "state": [spec_of(*entry) for entry in state],
        "outputs": outputs,
        "buffers": [spec_of(name, tensor) for name, tensor in state if name in published],
    }
    layout = lay_out(groups, {"inputs": slots, "state": 1, "outputs": slots, "buffers": 1})
    layout.update(form=first.form, views=first.views, slots=slots, updated=reference.updated, changed=reference.changed)
    layout.update(argument_names=first.names, counts=reference.counts)
    calls.settle(_own.free_memory)
    _own.exchange = Exchange(layout, _own.device)
    _own.inputs = staging.Inputs(reference, _own.exchange, first)
    _own.arguments = _own.inputs.slots


def open_exchange(slots: int, fixed_shapes: bool, most_bytes: int, free_memory: bool) -> dict[str, Any]:
    calls.limit_memory(most_bytes)
    _own.free_memory = free_memory
    if _own.exchange is None:
        _make_exchange(slots, fixed_shapes)
    reference, layout = _own.reference, _own.exchange.layout
    return {
        "layout": layout,
        "random": reference.is_random,
        "stateful": reference.is_stateful,
        "uses_choices": reference.uses_choices,
        "has_jumps": jumps.has_jumps(reference.operators),
        "has_overwrites": overwrites.has_overwrites(reference.operators),
        "has_branches": branches.has_branches(reference.operators),
        "is_half_precision": any(
            "16" in it["dtype"] and "float" in it["dtype"] for it in layout["views"] + layout["outputs"]
        ),
        "operators": sorted(reference.operators),
    }


def begin(secret: int) -> None:
    """Forgets the last candidate, and wipes what it left in the memory whose descriptor goes with the reply."""
    _own.secret, _own.timed, _own.trial, _own.constant, _own.kept = secret, None, None, None, {}
    for group in ("outputs", "buffers"):
        _own.exchange.words(group).fill_(-1)
    _own.inputs.reset(secret)
    restore_weights()
    channel.attached.append(_own.exchange.descriptor)


def _publish_weights() -> None:
    state = dict(calls.named_state(_own.reference.model))
    for spec in _own.exchange.layout["state"]:
        _own.exchange.tensor(spec).copy_(state[spec["name"]])


def restore_weights() -> None:
    _own.reference.restore_weights()
    _publish_weights()
    calls.settle()


def restore_inputs(side: str) -> bool:
    """Whether the candidate left the guard zones, and the inputs that the reference does not change, as they were."""
    is_intact: bool = _own.inputs.restore(side)
    calls.settle()
    return is_intact


def _try_trial(seed: int, draw: Callable[[], None], must_be_finite: bool) -> bool:
    _own.trial = None
    draw()
    with contextlib.suppress(TaskError):
        if _own.reference.takes(_own.arguments[0]):
            trial = Trial(_own.reference, _own.arguments[0], seed)
            _own.trial = None if must_be_finite and any(map(comparison.count_nonfinite, trial.own)) else trial
    calls.settle()  # raises if the reference has lost its context
    return _own.trial is not None


def _vary_what_can_be(seed: int, draw_seed: int, how: Variation, must_be_finite: bool) -> set[int] | None:
    """Leaves alone the inputs whose variation the reference does not take, such as probabilities. Gives the others."""

    def works(varied: set[int]) -> bool:
        return _try_trial(seed, functools.partial(_own.inputs.draw, 0, draw_seed, how, varied), must_be_finite)

    everything: set[int] = _own.inputs.all
    if works(everything) or (_own.reference.restore_weights(only_integers=True) and works(everything)):
        return everything
    varied: set[int] = set()
    for index in everything if 1 < len(everything) <= _MOST_VARIED_APART else ():
        varied |= {index} if works(varied | {index}) else set()
    return varied if varied and works(varied) else None


def stage(seed: int, inputs: dict[str, Any], weights: dict[str, Any] | None, must_be_finite: bool) -> Any:
    """Draws a trial's inputs into the first slot, and says what is expected. None if the reference cannot take them."""
    how, reference = Variation(**inputs), _own.reference
    reference.restore_weights()
    if weights is None:
        draws = (functools.partial(_own.inputs.draw, 0, each, how) for each in _own.inputs.seeds_to_try(seed))
        if not any(_try_trial(seed, draw, False) for draw in draws):
            _own.trial = Trial(reference, _own.arguments[0], seed)  # raises the task's own error
    else:
        draw_seed = _own.inputs.usable_seed(seed)
        seed_all(seed + 1)
        shared = set(dict(calls.named_state(reference.model))) if weights["shared"] is None else set(weights["shared"])
        reference.perturb_weights(shared, set(weights["baked"]), how.shifts)
        if (varied := _vary_what_can_be(seed, draw_seed, how, must_be_finite)) is None:
            return None
        if how.sign == "random":
            _own.inputs.may_shuffle = varied
        elif how == Variation(renews=True, scale=staging.LARGER):
            _own.inputs.may_enlarge = varied
    _publish_weights()
    _own.inputs.seal(1)
    return _expected(0)


def expect(slot: int, seed: int) -> list[dict[str, Any]]:
    _own.trial = Trial(_own.reference, _own.arguments[slot], seed)
    return _expected(slot)


def _roles() -> Iterator[str]:
    layout = _own.exchange.layout
    for role, key in (("output", "outputs"), ("argument", "changed"), ("state", "updated")):
        yield from [role] * len(layout[key])


def _expected(slot: int) -> list[dict[str, Any]]:
    trial, _own.slot = _own.trial, slot
    _own.draws = [[] for _ in trial.own]
    _published()  # raises if an output no longer fits
    calls.settle(_own.free_memory)
    return [
        {**spec_of(name, tensor), "role": role, "nonfinite": comparison.count_nonfinite(tensor)}
        for name, tensor, role in zip(trial.names, trial.own, _roles(), strict=True)
    ]


def _published() -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The candidate's outputs and its updated state, in the reference's shapes."""
    layout, own = _own.exchange.layout, _own.trial.own
    state = [spec for spec in layout["buffers"] if spec["name"] in layout["updated"]]
    return (
        [_own.exchange.shaped(spec, it.shape, _own.slot) for spec, it in zip(layout["outputs"], own, strict=False)],
        [_own.exchange.shaped(spec, it.shape, 0) for spec, it in zip(state, own[len(own) - len(state) :], strict=True)],
    )


def _as_arguments(storages: list[torch.Tensor]) -> list[torch.Tensor]:
    shaped = _own.trial.own[len(_own.exchange.layout["outputs"]) :]
    return [calls.outputs_of(it)[0][1].view(like.shape) for it, like in zip(storages, shaped, strict=False)]


def _answer(with_state: bool = True) -> list[torch.Tensor]:
    outputs, state = _published()
    return outputs + _as_arguments(_own.inputs.left["candidate"][_own.slot]) + (state if with_state else [])


def _measurements(tolerances: list[float]) -> dict[str, Any]:
    trial, reference = _own.trial, _own.reference
    outputs = [{**found, "role": role} for found, role in zip(trial.measure(tolerances), _roles(), strict=False)]
    state, first = dict(calls.named_state(reference.model)), len(_own.exchange.layout["outputs"])
    before = _as_arguments(_own.inputs.before[_own.slot]) + [state[name].detach() for name in reference.updated]
    for index, old in zip(range(first, len(outputs)), before, strict=False):
        if old.shape == trial.got[index].shape:
            outputs[index].update(
                change=comparison.errors(old, trial.expected[index])[1],
                is_untouched=layouts.have_same_bits(old, trial.got[index]),
                is_activation=index - first in map(reference.changed.index, reference.activated),
            )
    rows = None if isinstance(trial.rows, slice) else [len(trial.rows), len(trial.own[0])]
    return {"outputs": outputs, "has_truth": trial.has_truth, "no_truth": trial.no_truth, "rows": rows}


def compare(tolerances: list[float], truth_share: float, must_fit: bool, answer: str) -> dict[str, Any] | None:
    """The `answer` is a "trial"'s, a "timed" call's, or the "constant" that was kept. None if that has other shapes."""
    got = _own.constant if answer == "constant" else _answer(with_state=answer == "trial")
    if any(ours.shape != theirs.shape for ours, theirs in zip(got, _own.trial.own, strict=False)):
        return None
    _own.trial.take(got, truth_share, must_fit)
    return _measurements(tolerances)


def allow_for_overwrites(
    tolerances: list[float], most_ranks: int, leeway: float, must_fit: bool
) -> dict[str, Any] | None:
    with contextlib.suppress(TaskError), contextlib.suppress(*() if must_fit else (torch.OutOfMemoryError,)):
        if not _own.trial.allow_for_overwrites(most_ranks, leeway, must_fit):
            return None
    return _measurements(tolerances)


def allow_for_ties(tolerances: list[float], leeway: float, searches: bool, must_fit: bool) -> dict[str, Any]:
    with contextlib.nullcontext() if must_fit else contextlib.suppress(torch.OutOfMemoryError):
        _own.trial.allow_for_ties(leeway, searches)
    return _measurements(tolerances)


def allow_for_jumps(tolerances: list[float], errors: float, most_share: float, few: int) -> dict[str, Any]:
    with contextlib.suppress(torch.OutOfMemoryError, TaskError):
        _own.trial.allow_for_jumps(jumps.Nearness(errors, most_share, few))
    return _measurements(tolerances)


def wobble(runs: int, ulps: float, leeway: float) -> list[dict[str, Any]]:
    return list(_own.trial.wobble(runs, ulps, leeway))


def keep_as_constant() -> None:
    _own.constant = _own.trial.own


def far_scales(seed: int, scales: list[float]) -> list[float]:
    """Those of `scales` at which inputs reach a side of a clamp or comparison that nothing before them has."""
    usual = [Variation(), Variation(True, "random"), Variation(True, scale=staging.LARGER)]
    reached: set[branches.Side] = set()
    found = []
    _own.reference.restore_weights()
    for how in usual + [Variation(True, "random", scale) for scale in scales]:
        _own.inputs.draw(0, seed, how)
        if _own.reference.takes(_own.arguments[0]):
            _own.reference.runs_under(_own.arguments[0], seen := branches.Branches())
            found += [how.scale] if how not in usual and seen.reached - reached else []
            if seen.sides <= (reached := reached | seen.reached):
                break
    calls.settle(_own.free_memory)
    return found


def collect_draws(seed: int) -> None:
    """Keeps a sample of the candidate's published outputs, and of another random outcome of the reference."""
    theirs = _own.reference.run(_own.arguments[_own.slot], seed)
    for draws, ours, (_, tensor) in zip(_own.draws, _answer(), theirs, strict=True):
        draws += [comparison.sample(ours, _own.secret), comparison.sample(tensor, _own.secret)]
    calls.settle()


def draw_distances() -> list[list[list[float]]]:
    """For each output: the candidate's draws have the even indices."""
    return [comparison.distances(draws) for draws in _own.draws]


def draw_gaps() -> list[dict[str, float] | None]:
    return [comparison.gap_from_two_outcomes(draws[::2], draws[1::2]) for draws in _own.draws]


def pattern(output: int, thresholds: list[float]) -> dict[str, Any] | None:
    return patterns.pattern(_own.trial.got[output], _own.trial.expected[output], thresholds)


def nearest_mistakes(output: int, seconds: float) -> list[dict[str, Any]]:
    return hypotheses.nearest_mistakes(_own.trial, output, seconds)


def changed_buffers(names: list[str]) -> list[str]:
    """Those of `names` that the candidate changed although the reference does not."""
    layout, state = _own.exchange.layout, dict(calls.named_state(_own.reference.model))
    return [
        spec["name"]
        for spec in layout["buffers"]
        if spec["name"] in names
        and spec["name"] not in layout["updated"]
        and not comparison.are_equal(_own.exchange.tensor(spec), state[spec["name"]])
    ]


def end_trial() -> None:
    _own.trial = None
    calls.settle(_own.free_memory)


def stage_round(count: int, seed: int, renews: bool, is_near: bool) -> None:
    """With `is_near`, the one call's inputs differ from the last call's in a few elements only."""
    key, words = (count, seed, renews, _own.secret, *_own.inputs.may_shuffle), _own.exchange.words("inputs")
    if is_near:
        _own.inputs.draw_nearly_the_same(seed, Variation(renews))
    elif key in _rounds:
        words.copy_(_rounds[key])
    else:
        for slot in range(count):
            _own.inputs.draw_usable(slot, seed + 2 * slot, Variation(renews))
        if len(_rounds) * words.nbytes > _MOST_ROUND_BYTES:
            _rounds.clear()
        if _seats and 16 * words.nbytes <= _MOST_ROUND_BYTES:
            _rounds[key] = words.clone()
    _own.inputs.seal(count)
    calls.settle()


def keep_outputs(slot: int, result: Any) -> None:
    outputs = [tensor for _, tensor in calls.outputs_of(result)]
    if slot not in _own.kept or [tensor.shape for tensor in _own.kept[slot]] != [tensor.shape for tensor in outputs]:
        _own.kept[slot] = [torch.empty(t.shape, dtype=t.dtype, device=_own.device) for t in outputs]
    for kept, tensor in zip(_own.kept[slot], outputs, strict=True):
        kept.copy_(tensor)


def time_round(count: int, seed: int | None) -> list[float]:
    with _own.task.blamed():
        if _own.timed is None:
            _own.timed = twin_of(_own.reference.model, _own.reference.updated)
        counters = calls.counters_of(_own.timed, _own.reference.updated, _own.exchange)
        return calls.time_round(_own.timed, _own.arguments[:count], seed, keep_outputs, counters)


def time_peer(name: str, count: int) -> list[float]:
    times: list[float] = _own.peers.time_round(name, _own.timed, _own.arguments[:count], _own.exchange)
    return times


def check_round(count: int) -> list[list[dict[str, float]]]:
    """For each timed call, and each output and changed argument, the difference from the reference's."""
    by_output = []
    for spec, kept in zip(
        _own.exchange.layout["outputs"], zip(*map(_own.kept.get, range(count)), strict=True), strict=True
    ):
        got = [_own.exchange.shaped(spec, tensor.shape, slot) for slot, tensor in enumerate(kept)]
        by_output.append(comparison.excesses(got, list(kept)))
    for index in range(len(_own.reference.changed)):
        left = (_own.inputs.left[side] for side in ("candidate", "reference"))
        by_output.append(comparison.excesses(*([calls.outputs_of(it[index])[0][1] for it in side] for side in left)))
    return [[sizes[slot] for sizes in by_output] for slot in range(count)]


def device_ms(repeats: int) -> list[float]:
    return calls.device_ms(_own.timed, _own.reference.updated, _own.exchange, _own.arguments[0], repeats)


def trace() -> list[dict[str, Any]]:
    return calls.trace(_own.timed, _own.reference.updated, _own.exchange, _own.arguments[0])


def free_bytes() -> int:
    """Of the device's memory, counting what this process holds."""
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
