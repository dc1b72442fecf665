"""The reference's worker. It draws the inputs, knows the answers, and measures the candidate's outputs against them."""

import functools
from types import SimpleNamespace
from typing import Any

import torch

from kernelwright.worker import (
    calls,
    channel,
    comparison,
    launches,
    layouts,
    pretend_cuda,
    sizing,
    stopwatch,
    variation,
)
from kernelwright.worker.calls import tensors_in
from kernelwright.worker.exchange import Exchange, lay_out, size_of, spec_of
from kernelwright.worker.expectation import Reference, twin_of
from kernelwright.worker.task import TaskError, load_task, seed_all

_own = SimpleNamespace(peers=None, first_samples=None, backup=None, timed=None, kept={})
_GUARD_WORD = 0x7FF5_A5A5_7FF5_A5A5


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
    variation.randomise_signs(values)
    comparison.count_nonfinite(values)
    comparison.difference(values, 2 * values, [0])
    comparison.excesses([values] * 2, [values] * 2, 1e-2)
    comparison.errors(comparison.sample(values.double(), 0), comparison.sample(values, 0))
    torch.equal(torch.cat([values.long().sum()[None]] * 2), comparison.sample(values.long(), 0, 2))


def prepare(task: dict[str, Any]) -> dict[str, Any]:
    sizes = sizing.measure(load_task(task), _own.device)
    _own.task = load_task(task)  # the first may now hold fake tensors
    return sizes


def compile_peers() -> None:
    from kernelwright.worker import peers

    _own.peers = peers.Peers(_own.task, _own.device)


def open_exchange(slots: int, fixed_shapes: bool, most_bytes: int, free_memory: bool, secret: int) -> dict[str, Any]:
    calls.limit_memory(most_bytes)
    _own.free_memory, _own.secret = free_memory, secret
    reference = _own.reference = Reference(_own.task, _own.device)
    drawn = _own.task.draw_inputs(_own.device, secret)
    _own.first_draw = [comparison.sample(storage, secret, 256) for storage in layouts.storages_in(drawn)]
    inputs = [spec_of(f"storage {index}", storage) for index, storage in enumerate(layouts.storages_in(drawn))]
    form, views = calls.encode_form(drawn), layouts.views_in(drawn)
    if len(views) != len(tensors_in(drawn)):
        raise NotImplementedError("it has a sparse input")
    found, is_random = reference.survey(drawn)
    outputs = [spec_of(*output) for output in found]
    del drawn, found
    if not outputs:
        raise TaskError(f"{_own.task.name}: the reference returns no tensor")
    for spec in outputs if not fixed_shapes else []:
        spec["capacity"] = 4 * size_of(spec) + 8 * sum(map(size_of, inputs))
    state = calls.named_state(reference.model)
    groups = {
        "inputs": inputs,
        "state": [spec_of(*entry) for entry in state],
        "outputs": outputs,
        "buffers": [spec_of(*entry) for entry in reference.model.named_buffers()],
    }
    layout = lay_out(groups, {"inputs": slots, "state": 1, "outputs": slots, "buffers": 1})
    layout.update(form=form, views=views, slots=slots, updated=reference.updated)
    calls.settle(free_memory)
    _own.exchange = Exchange(layout, _own.device)
    _own.exchange.words("inputs").fill_(_GUARD_WORD)
    _own.arguments = calls.arguments_in(_own.exchange)
    set_weights(False, [], 0)
    channel.attached.append(_own.exchange.descriptor)
    return {"layout": layout, "random": is_random, "changes_inputs": reference.changes_inputs}


def set_weights(perturbed: bool, shared: list[str], seed: int) -> None:
    _own.reference.set_weights(perturbed, set(shared), seed)
    state = dict(calls.named_state(_own.reference.model))
    for spec in _own.exchange.layout["state"]:
        _own.exchange.tensor(spec).copy_(state[spec["name"]])
    calls.settle()


def _filling(storage: torch.Tensor, arguments: Any) -> torch.Tensor | None:
    """The one argument that is all of `storage`. What lies between the elements of another need be no valid index."""
    on_it = {id(t): t for t in tensors_in(arguments) if t.untyped_storage() is storage.untyped_storage()}
    return next((tensor for tensor in on_it.values() if len(on_it) == 1 and layouts.is_dense(tensor)), None)


def _draw(slot: int, seed: int, renew: bool, shuffle: bool) -> None:
    """`renew` changes the inputs that the task draws the same every time."""
    targets = layouts.storages_in(_own.arguments[slot])
    inputs = _own.task.draw_inputs(_own.device, seed)
    drawn = layouts.storages_in(inputs)
    if layouts.views_in(inputs) != _own.exchange.layout["views"] or [*map(len, drawn)] != [*map(len, targets)]:
        drawn = layouts.storages_in(_own.task.draw_inputs(_own.device, _own.secret))
    if not hasattr(_own, "fixed"):
        samples = (comparison.sample(tensor, _own.secret, 256) for tensor in drawn)
        _own.fixed = [
            torch.equal(new.view(torch.uint8), old.view(torch.uint8))
            for new, old in zip(samples, _own.first_draw, strict=True)
        ]
    for target, tensor in zip(targets, drawn, strict=True):
        target.copy_(tensor)
    if renew and any(_own.fixed):
        seed_all(seed + 1)
        for target in (target for target, fixed in zip(targets, _own.fixed, strict=True) if fixed):
            if variation.is_varied(target):
                if shuffle and not target.any():
                    target.uniform_()
                variation.jitter(target)
            elif shuffle and (view := _filling(target, _own.arguments[slot])) is not None:
                variation.shuffle(view)


def _fingerprint() -> torch.Tensor:
    """The sum notices any accident. The secret sample notices a change that was made to keep the sum."""
    words = _own.exchange.words("inputs")
    return torch.cat([words.sum()[None], comparison.sample(words, _own.secret)])


def _seal() -> None:
    _own.fingerprint = _fingerprint()
    if _own.reference.changes_inputs:
        _own.backup = _own.exchange.words("inputs").clone()


def restore_inputs() -> bool:
    """Whether the inputs and their guard zones are as drawn. Where the reference writes them, anyone may."""
    if _own.backup is not None:
        _own.exchange.words("inputs").copy_(_own.backup)
    return torch.equal(_fingerprint(), _own.fingerprint)


def stage(seed: int, renew: bool, signed: bool, scale: float) -> list[dict[str, Any]]:
    """Draws a trial's inputs into the first slot, and works out what is expected."""
    _own.expected = _own.truth = None
    _draw(0, seed, renew, shuffle=signed)
    for tensor in filter(variation.is_varied, layouts.storages_in(_own.arguments[0])):
        if signed:
            variation.randomise_signs(tensor)
        if scale != 1:
            variation.rescale(tensor, scale)
    _seal()
    return expect(0, seed)


def expect(slot: int, seed: int) -> list[dict[str, Any]]:
    _own.slot, _own.seed = slot, seed
    _own.expected = _own.reference.run(_own.arguments[slot], seed)
    found = [{**spec_of(*pair), "nonfinite": comparison.count_nonfinite(pair[1])} for pair in _own.expected]
    _own.draws = [[] for _ in found]
    _candidates()  # raises if an output no longer fits
    calls.settle(_own.free_memory)
    return found


def _candidates() -> list[torch.Tensor]:
    """What the candidate published, in the shapes of `_own.expected`."""
    layout = _own.exchange.layout
    places = [(spec, _own.slot) for spec in layout["outputs"]]
    places += [(spec, 0) for spec in layout["buffers"] if spec["name"] in layout["updated"]]
    return [
        _own.exchange.shaped(spec, tensor.shape, slot)
        for (spec, slot), (_, tensor) in zip(places, _own.expected, strict=True)
    ]


def _find_truth(expected: list[torch.Tensor], share: float, worst_rows: set[int], must_fit: bool) -> str | None:
    """Sets `_own.truth`, for `_own.rows`; or says why float64 cannot be had."""
    arguments, reference = _own.arguments[_own.slot], _own.reference
    _own.rows, _own.truth = slice(None), expected
    try:
        if share < 1 and (part := reference.run_rows_in_float64(arguments, expected, share, worst_rows)):
            _own.rows, _own.truth = part
            return None
        found = reference.run_in_float64(arguments, _own.seed)
    except torch.OutOfMemoryError:
        if must_fit:
            raise
        return "it does not fit in memory"
    except TaskError as error:
        return str(error)
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return "it gives other shapes"
    _own.truth = found
    return None


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if isinstance(_own.rows, slice) else tensor[_own.rows]


def compare(tolerances: list[float], truth_share: float, must_fit: bool) -> dict[str, Any]:
    """With a `truth_share` of 0, the reference's own output stands in for the truth."""
    expected, got = [tensor for _, tensor in _own.expected], _candidates()
    differences = [comparison.difference(ours, theirs, tolerances) for ours, theirs in zip(got, expected, strict=True)]
    worst_rows = {
        found["worst_at"] // (tensor.numel() // len(tensor))
        for found, tensor in zip(differences, expected, strict=True)
        if tensor.dim() and tensor.numel()
    }
    _own.rows, _own.truth = slice(None), expected
    no_truth = _find_truth(expected, truth_share, worst_rows, must_fit) if truth_share else None
    samples = [comparison.sample(tensor, _own.secret) for tensor in expected]
    _own.first_samples = _own.first_samples or samples
    outputs = []
    for index, (name, theirs) in enumerate(_own.expected):
        scale, error, own_error = comparison.errors(_own.truth[index], _rows(got[index]), _rows(theirs))
        first, now = _own.first_samples[index], samples[index]
        outputs.append(
            {
                "name": name,
                "elements": theirs.numel(),
                "epsilon": torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0,
                "scale": scale,
                "candidate": error,
                "reference": own_error,
                "difference": differences[index],
                "constant": comparison.difference(first, now, tolerances) if first.shape == now.shape else None,
            }
        )
    rows = None if isinstance(_own.rows, slice) else [len(_own.rows), len(expected[0])]
    return {"outputs": outputs, "no_truth": no_truth, "rows": rows}


def wobble(runs: int, ulps: float) -> list[dict[str, Any]]:
    """Reruns the reference with its inputs' last bits changed: how far it then strays, and which integers flip."""
    arguments, got = _own.arguments[_own.slot], _candidates()
    strays = [{"mean": 0.0, "worst": 0.0} for _ in got]
    unexcused = {i: got[i] != tensor for i, (_, tensor) in enumerate(_own.expected) if not tensor.is_floating_point()}
    for index in unexcused if isinstance(_own.rows, slice) else []:
        unexcused[index] &= got[index] != _own.truth[index]
    for run in range(runs):
        seed_all(_own.secret + run // 2)  # opposite moves in pairs, so that a tie of two falls both ways
        moved = layouts.remade(arguments, functools.partial(variation.wobbled, ulps=ulps * (-1) ** run))
        for index, (_, tensor) in enumerate(_own.reference.run(moved, _own.seed)):
            if tensor.shape != got[index].shape:
                continue
            if index in unexcused:
                unexcused[index] &= tensor == _own.expected[index][1]
            else:
                error = comparison.errors(_own.truth[index], _rows(tensor))[1]
                strays[index] = {key: max(value, error[key]) for key, value in strays[index].items()}
        del moved
    return [
        {"reference": stray, "unexcused": int(unexcused[index].count_nonzero()) if index in unexcused else 0}
        for index, stray in enumerate(strays)
    ]


def collect_draws(seed: int) -> None:
    """Keeps a sample of the candidate's published outputs, and of another random outcome of the reference."""
    theirs = _own.reference.run(_own.arguments[_own.slot], seed)
    for draws, ours, (_, tensor) in zip(_own.draws, _candidates(), theirs, strict=True):
        draws += [comparison.sample(ours, _own.secret), comparison.sample(tensor, _own.secret)]
    calls.settle()


def draw_distances() -> list[list[list[float]]]:
    """For each output: the candidate's draws have the even indices."""
    return [comparison.distances(draws) for draws in _own.draws]


def pattern(output: int, threshold: float) -> dict[str, Any] | None:
    return comparison.pattern(_candidates()[output], _own.expected[output][1], threshold)


def changed_buffers(names: list[str]) -> list[str]:
    """Those of `names` that the candidate changed although the reference does not."""
    layout, buffers = _own.exchange.layout, dict(_own.reference.model.named_buffers())
    return [
        spec["name"]
        for spec in layout["buffers"]
        if spec["name"] in names
        and spec["name"] not in layout["updated"]
        and not torch.equal(_own.exchange.tensor(spec).nan_to_num(), buffers[spec["name"]].nan_to_num())
    ]


def end_trial() -> None:
    _own.expected = _own.truth = None
    calls.settle(_own.free_memory)


def stage_round(count: int, seed: int, shuffle: bool) -> None:
    for slot in range(count):
        _draw(slot, seed + 2 * slot, True, shuffle)
    _seal()
    calls.settle()


def keep_outputs(slot: int, result: Any) -> None:
    outputs = [tensor for _, tensor in calls.outputs_of(result)]
    if [tensor.shape for tensor in _own.kept.get(slot, [])] != [tensor.shape for tensor in outputs]:
        _own.kept[slot] = [torch.empty(t.shape, dtype=t.dtype, device=_own.device) for t in outputs]
    for kept, tensor in zip(_own.kept[slot], outputs, strict=True):
        kept.copy_(tensor)


def time_round(count: int, seed: int | None) -> list[float]:
    with _own.task.blamed():
        if _own.timed is None:
            _own.timed = twin_of(_own.reference.model)
        return calls.time_round(_own.timed, _own.arguments[:count], seed, keep_outputs)


def time_peer(name: str, count: int) -> list[float]:
    times: list[float] = _own.peers.time_round(name, _own.reference.model, _own.arguments[:count])
    return times


def check_round(count: int, tolerance: float) -> list[list[dict[str, float]]]:
    """For each timed call and output, the difference from the reference's beyond a relative `tolerance`."""
    by_output = []
    for spec, kept in zip(
        _own.exchange.layout["outputs"], zip(*map(_own.kept.get, range(count)), strict=True), strict=True
    ):
        got = [_own.exchange.shaped(spec, tensor.shape, slot) for slot, tensor in enumerate(kept)]
        by_output.append(comparison.excesses(got, list(kept), tolerance))
    return [list(sizes) for sizes in zip(*by_output, strict=True)]


def device_ms(repeats: int) -> list[float]:
    return stopwatch.device_ms(lambda: _own.timed(*_own.arguments[0]), repeats)


def trace() -> list[dict[str, Any]]:
    return launches.trace(lambda: _own.timed(*_own.arguments[0]))
