"""Subscripts with numbers, slices, masks and positions that depend on data."""

import operator
from typing import Any, NamedTuple

import torch

from kernelwright.capture.staging import bounds, rowwise, terms
from kernelwright.capture.staging.axes import Axis
from kernelwright.capture.staging.terms import Term, Unstageable, elementwise, where, workspace
from kernelwright.capture.staging.values import Listed, Number, Staged, number, staged, term_of


def coordinates(mask: Any) -> tuple[Staged, ...]:
    """As `nonzero(as_tuple=True)`."""
    values = term_of(mask)
    if not values.shape or 0 in values.shape:
        raise Unstageable("a mask has no axis or no element")
    axis = Axis.of_mask(values)
    found: list[Staged] = []
    rest = axis.source
    for dim, extent in reversed(list(enumerate(values.shape))):
        position = terms.reshaped(elementwise(torch.remainder, rest, extent) if dim else rest, [1])
        workspace().below[position] = extent
        workspace().ascending.update({} if dim else {position: len(values.shape) > 1})
        found.insert(0, Staged(position, axis))
        rest = elementwise(torch.floor_divide, rest, extent)
    return tuple(found)


def _slice_end(end: Any, default: Any, length: Any) -> Term:
    """By Python's rules."""
    term = term_of(default if end is None else end)
    term = terms.cast(terms.reshaped(term, ()), torch.int64)
    if isinstance(length, int) and terms.lies_in(term, length + 1):
        return term
    wrapped = where(elementwise(torch.lt, term, 0), elementwise(torch.add, term, term_of(length)), term)
    return elementwise(torch.minimum, elementwise(torch.clamp_min, wrapped, 0), term_of(length))


def _sliced(item: slice, length: Any, extent: int) -> Staged:
    """Its positions."""
    if item.step not in (None, 1):
        raise Unstageable("a slice with a step depends on data")
    start, end = _slice_end(item.start, 0, length), _slice_end(item.stop, length, length)
    count = number(elementwise(torch.sub, end, start))
    if isinstance(count, int):
        positions = Staged(elementwise(torch.add, start, terms.counting(count)))
    else:
        axis = Axis.of_slice(start, end, extent)
        axis.ends = (
            start if item.start is None else term_of(item.start),
            end if item.stop is None else term_of(item.stop),
        )
        positions = Staged(terms.reshaped(axis.source, [1]), axis)
    workspace().below[positions.term] = extent
    return positions


def _checked(index: Staged, length: Any, extent: int) -> tuple[Term, bool]:
    """And whether the device has to check it. It is zero wherever eager would not have used it."""
    bounds.limit(index.term, extent)
    if isinstance(length, int) and terms.lies_in(index.term, extent):
        return index.term, False
    if workspace().below.get(index.term, extent + 1) <= extent and isinstance(length, int):
        return index.term, False
    term = terms.cast(index.term, torch.int64)
    if not isinstance(length, int):
        term = where(elementwise(torch.lt, term, 0), elementwise(torch.add, term, length.term), term)
        is_inside = terms.both(elementwise(torch.ge, term, 0), elementwise(torch.lt, term, length.term))
        term = where(is_inside, term, extent)
    return where(terms.both(workspace().guard, index.axis.is_inside if index.axis else None), term, 0), True


class Selection(NamedTuple):
    """Positions for the axes of a tensor from `dim` on, which broadcast together."""

    dim: int
    positions: list[Term]
    is_checked: bool
    axis: Axis | None
    at: int

    def of(self, source: Staged) -> Staged:
        if source.axis is not None and self.axis is not None:
            raise Unstageable("a tensor has two axes whose lengths depend on data")
        term = terms.pick(source.term, self.dim, self.positions, self.is_checked)
        if source.axis is None:
            return Staged(term, self.axis, self.dim + self.at)
        moved = len(term.shape) - source.ndim if source.at > self.dim else 0
        return Staged(term, source.axis, source.at + moved)


def _is_plain(item: Any) -> bool:
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    return not any(isinstance(it, Staged | torch.Tensor | list) for it in parts)


def is_mask(item: Any) -> bool:
    return isinstance(item, Staged | torch.Tensor) and item.dtype in (torch.bool, torch.uint8)


def _items(index: Any, rank: int) -> list[Any]:
    """One for each axis, and None for each new one."""
    items: list[Any] = []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, bool):
            raise Unstageable("True or False is a subscript beside one that depends on data")
        if isinstance(item, list):
            item = item.rows if isinstance(item, Listed) else torch.tensor(item, device=workspace().device)
        items += coordinates(item) if is_mask(item) else [item]
    rest = [slice(None)] * (rank - sum(it is not None and it is not Ellipsis for it in items))
    at = next((i for i, it in enumerate(items) if it is Ellipsis), len(items))
    return [*items[:at], *rest, *items[at + 1 :]]


def _padded(source: Staged) -> Staged:
    assert source.axis is not None
    row = terms.reshaped(source.term, source.term.shape[: source.at] + source.term.shape[source.at + 1 :])
    return Staged(terms.table(row, source.axis.position, source.at))


def with_length(source: Staged, length: int) -> Staged:
    """The device stops if it has another."""
    assert source.axis is not None
    known = rowwise.on_axis(source, Axis(terms.constant(length)))
    return _padded(known)


def _one_of(source: Staged, index: Any) -> Staged:
    """With that axis kept. Nothing need bound it for this."""
    assert source.axis is not None
    position, count = term_of(index), source.axis.count
    position = where(elementwise(torch.lt, position, 0), elementwise(torch.add, position, count), position)
    is_inside = terms.both(elementwise(torch.ge, position, 0), elementwise(torch.lt, position, count))
    position = terms.checked(position, where(workspace().guard, is_inside, True))
    return Staged(terms.substitute(source.term, {source.axis.position: position}))


def _cut(source: Staged, item: Any) -> Staged | None:
    """The start of an axis that is known to be as long."""
    assert source.axis is not None
    if not (isinstance(item, slice) and _is_plain(item) and not item.start and item.step is None):
        return None
    if not 0 < item.stop <= bounds.least_of(source.axis.count):
        return None
    short = Axis(terms.constant(item.stop))
    return _padded(Staged(terms.substitute(source.term, {source.axis.position: short.position}), short, source.at))


def selections(source: Any, index: Any) -> tuple[Any, list[Selection]]:
    """The view that the plain part of a subscript takes, and what then selects from that, the last axes first."""
    items, lengths = _items(index, source.ndim), {}
    if isinstance(source, Staged) and len(source.axes) > 1 and all(map(_is_plain, items)):
        return rowwise.apply(operator.getitem, source, tuple(items)), []
    own = [i for i, it in enumerate(items) if it is not None]
    if isinstance(source, Staged) and source.axis is not None:
        place = own[source.at]
        if not (_is_plain(items[place]) and items[place] == slice(None)):
            if isinstance(item := items[place], int | Number) and source.axis.position.bound is None:
                source, items[place] = _one_of(source, item), 0
            elif (cut := _cut(source, items[place])) is not None:
                source, items[place] = cut, slice(None)
            else:
                source, lengths = _padded(source), {place: source.shape[source.at]}
    varies = [not _is_plain(it) or i in lengths for i, it in enumerate(items)]
    plain = tuple(slice(None) if moves else it for it, moves in zip(items, varies, strict=True))
    view = source
    if any(it != slice(None) for it in plain):
        view = rowwise.apply(operator.getitem, source, plain) if isinstance(source, Staged) else source[plain]

    groups: list[list[tuple[int, Staged, Any]]] = []  # dim, positions and length
    dim, positions_at = 0, None
    for place, item in enumerate(items):
        if varies[place]:
            extent = staged(view).term.shape[dim]
            length = lengths.get(place, extent)
            positions = _sliced(item, length, extent) if isinstance(item, slice) else staged(item)
            is_tensor = positions.ndim > 0 and not isinstance(item, slice)
            joins = is_tensor and positions_at is not None
            if joins and positions_at != dim - 1:
                raise Unstageable("positions that depend on data index axes that are not neighbours")
            groups += [] if joins else [[]]
            groups[-1].append((dim, positions, extent if isinstance(item, slice) else length))
            positions_at = dim if is_tensor else positions_at
        dim += varies[place] or not isinstance(item, int)
    return view, [_selection(group, staged(view).term.shape) for group in reversed(groups)]


def _selection(group: list[tuple[int, Staged, Any]], shape: tuple[int, ...]) -> Selection:
    axis = rowwise.shared_axis([positions for _, positions, _ in group])
    found = [_checked(rowwise.on_axis(positions, axis), length, shape[dim]) for dim, positions, length in group]
    rank = max(positions.ndim for _, positions, _ in group)
    places = {it.at + rank - it.ndim for _, it, _ in group if it.axis is not None}
    at = min(places, default=0)
    if len(places) > 1 or (
        axis and any(0 <= at + it.ndim - rank < it.ndim and it.term.shape[at - rank] != 1 for _, it, _ in group)
    ):
        raise Unstageable("positions of known and unknown lengths are broadcast together")
    return Selection(group[0][0], [term for term, _ in found], any(checks for _, checks in found), axis, at)


def get_item(source: Any, index: Any) -> Any:
    view, all_selections = selections(source, index)
    for selection in all_selections:
        view = selection.of(staged(view))
    items = index if isinstance(index, tuple) else (index,)
    if all_selections and not any(isinstance(it, Staged | torch.Tensor) and it.ndim for it in items):
        view.is_shared = True
    return view


def index_select(source: Any, dim: int, index: Any) -> Any:
    return get_item(source, (*[slice(None)] * (dim % source.ndim), index if index.ndim else index[None]))
