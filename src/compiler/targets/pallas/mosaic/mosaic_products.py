"""What products for Mosaic GPU are written with: wgmma, and the ways into and out of its shared memory."""

import functools
import math
from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from .mosaic_functions import INTERPRET, gather, only_read, thread_elements, thread_runs, warpgroup_id


def swizzling(dtype, swizzle):
    return plgpu.TilingTransform((8, swizzle // dtype.itemsize)), plgpu.SwizzleTransform(swizzle)


def swizzled(shape, dtype, swizzle):
    """Shared memory as wgmma reads it."""
    return plgpu.SMEM(shape, dtype, transforms=swizzling(dtype, swizzle))


def wgmma(total, form, *pairs, warpgroup=0, meanwhile=lambda: None):
    """`total` plus the products of matrices in shared memory. Two warpgroups each take half the left ones' rows."""
    rows, row_axis = total.shape[0], form.index("m")

    def own(a):
        if a.shape[row_axis] == rows:
            return a
        start = warpgroup * rows
        if INTERPRET:
            return lax.dynamic_slice_in_dim(a, start, rows, row_axis)
        return a.at[pl.ds(start, rows)] if row_axis == 0 else a.at[:, pl.ds(start, rows)]

    def add(sums):
        for a, b in pairs:
            a = own(a) if row_axis == 0 else own(a).transpose((1, 0))
            plgpu.wgmma(sums, a, b if form.endswith("kn") else b.transpose((1, 0)))
        meanwhile()

    if not INTERPRET:
        return pl.run_state(add)(plgpu.ACC.init(total))
    for pair in pairs:
        a, b = (lax.reduce_precision(x, 8, 10) if x.dtype == jnp.float32 else x for x in pair)
        total += jnp.einsum(form + "->mn", own(a), b, precision="highest", preferred_element_type=jnp.float32)
    return total


def window_values(window):
    """What TMA would copy: zeros past the array's ends."""
    array = window.ref[...]
    for axis, at in reversed(list(enumerate(window.transforms[0].indices))):
        places = at.start + jnp.arange(at.size) if isinstance(at, pl.Slice) else at
        array = jnp.take(array, places, axis, fill_value=0)
    return array


def pipelined(steps, windows, body, carried, stages, swizzle, warpgroups=1):
    """Runs `body(*windows(step), carried)` for each step, on copies that TMA makes in shared memory ahead of it."""
    if INTERPRET:
        return lax.fori_loop(0, steps, lambda step, it: body(*map(window_values, windows(step)), it), carried)

    def run(buffers, loaded, read):
        # The last warpgroup makes the copies, so that the first never waits for it and the two take turns to multiply.
        copies = pl.when(warpgroups == 1 or warpgroup_id() == warpgroups - 1)

        def copy(step, stage):
            for window, buffer in zip(windows(step), buffers, strict=True):
                plgpu.copy_gmem_to_smem(window, buffer.at[stage], loaded.at[stage])

        def each_step(step, carried):
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(loaded.at[stage])
            carried = body(*(buffer.at[stage] for buffer in buffers), carried)
            plgpu.barrier_arrive(read.at[stage])

            @copies
            def _():
                plgpu.barrier_wait(read.at[stage])
                pl.when(step + stages < steps)(functools.partial(copy, step + stages, stage))

            return carried

        copies(lambda: pl.loop(0, min(stages, steps))(lambda step: copy(step, step)))
        return lax.fori_loop(0, steps, each_step, carried)

    buffers = [swizzled((stages, *window.shape), window.dtype, swizzle) for window in windows(0)]
    barriers = [plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in (len(buffers), warpgroups)]
    return pl.run_scoped(run, buffers, *barriers, collective_axes=() if warpgroups == 1 else "warpgroup")


class Runs(NamedTuple):
    """A matrix at any offsets, which come in aligned runs along its rows, with one mask for each. Masked ones are 0."""

    ref: Any
    tile: Any
    offsets: Any
    mask: Any = None
    run: int = 1

    def values(self):
        return gather(self.ref, self.tile, self.offsets, self.mask, axis=1, run=self.run)

    def start_copy(self, buffer, swizzle):
        """Each thread has its runs copied to where wgmma looks for them in `buffer`."""
        tile, itemsize = self.tile, self.ref.dtype.itemsize
        row, column = (tile.spread(tile.along(axis).lanes(), axis) for axis in (0, 1))
        start, width = column * itemsize, tile.shape[1] * itemsize
        at = (row & -8) * width + (start & -swizzle) * 8 + (row & 7) * swizzle + (start & swizzle - 1)
        size = self.run * itemsize
        sizes = tile.full(jnp.int32(size))
        code = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
        kinds = only_read(), plgpu.RefType(swizzling(self.ref.dtype, swizzle)), *[tile.layout] * 3

        @plgpu.inline_mgpu(arg_types=kinds)
        def copy(_, memory, shared, *arrays):
            offsets, places, sizes = map(thread_elements, arrays)
            source = llvm.addrspacecast(llvm.PointerType.get(1), mgpu.utils.memref_ptr(memory))
            target = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(shared))
            for number, *_ in thread_runs(tile, 1, self.run):
                pointer = mgpu.utils.getelementptr(source, [offsets[number]], memory.type.element_type)
                ptx(code, "r,l,r", arith.addi(target, places[number]), pointer, sizes[number])

        masked = sizes if self.mask is None else jnp.where(self.mask, sizes, 0)
        copy(self.ref, buffer, self.offsets, at ^ (at >> 3 & swizzle - 16), masked)


def ptx(code, constraints="", *operands):
    llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, code, constraints, has_side_effects=True)


def gathering(steps, operands, body, carried, stages, swizzle, warpgroups=1):
    """As `pipelined`, for `operands(step)` that are Runs. `body` also gets what it is to call while it multiplies."""
    if INTERPRET:
        return lax.fori_loop(0, steps, lambda step, it: body(*map(Runs.values, operands(step)), None, it), carried)

    @plgpu.inline_mgpu()
    def close_group(_):
        ptx("cp.async.commit_group;")

    def wait(pending):
        """Until all threads are here, with all but their last `pending` groups of copies done."""

        @plgpu.inline_mgpu()
        def arrive(_):
            ptx(f"cp.async.wait_group {pending}; fence.proxy.async.shared::cta;")
            gpu.barrier()

        arrive()

    def run(*buffers):
        def copy(step):
            @pl.when(step < steps)
            def _():
                for matrix, buffer in zip(operands(step), buffers, strict=True):
                    matrix.start_copy(buffer.at[lax.rem(step, stages)], swizzle)

            close_group()

        def each_step(step, carried):
            wait(stages - 2)
            ready = [buffer.at[lax.rem(step, stages)] for buffer in buffers]
            return body(*ready, functools.partial(copy, step + stages - 1), carried)

        pl.loop(0, stages - 1)(copy)
        totals = lax.fori_loop(0, steps, each_step, carried)
        wait(0)
        return totals

    shapes = [(it.tile.shape, it.ref.dtype) for it in operands(jnp.int32(0))]
    buffers = [swizzled((stages, rows * warpgroups, width), dtype, swizzle) for (rows, width), dtype in shapes]
    return pl.run_scoped(run, *buffers, collective_axes=() if warpgroups == 1 else "warpgroup")


def in_shared_memory(use, value, swizzle, warpgroups):
    """Calls `use` with a warpgroup's own copy of its `value`."""

    def run(buffers):
        buffer = buffers.at[0 if warpgroups == 1 else warpgroup_id()]
        buffer[...] = value
        plgpu.commit_smem()
        return use(buffer)

    buffers = swizzled((warpgroups, *value.shape), value.dtype, swizzle)
    return pl.run_scoped(run, buffers, collective_axes=() if warpgroups == 1 else "warpgroup")


def rearranged(value, tile, warpgroups=1):
    """A product as `tile` holds it, so that a warp can store whole lines where TMA cannot."""

    def load(buffer):
        found = tile.load(buffer)
        plgpu.commit_smem()  # all threads have read it before its memory is used again
        return found

    swizzle = min(128, value.shape[1] * value.dtype.itemsize)
    return value if INTERPRET else in_shared_memory(load, value, swizzle, warpgroups)


def copy_out(window, value, swizzle, warpgroups=1):
    """Stores through shared memory and TMA, in whole lines: a thread holds only two neighbours of a product."""

    def copy(buffer):
        plgpu.copy_smem_to_gmem(buffer, window)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    if INTERPRET:
        window[...] = value
    else:
        in_shared_memory(copy, value, swizzle, warpgroups)


def staged(body, *matrices):
    """Runs `body` on copies of these in shared memory."""
    if INTERPRET:
        return body(*matrices)

    def run(*buffers):
        for buffer, matrix in zip(buffers, matrices, strict=True):
            buffer[...] = matrix
        plgpu.commit_smem()
        return body(*buffers)

    swizzle = min(128, matrices[0].shape[1] * matrices[0].dtype.itemsize)
    return pl.run_scoped(run, *(swizzled(matrix.shape, matrix.dtype, swizzle) for matrix in matrices))


def prefetching(steps, loads, body, carried):
    """Runs `body(step, *loads(step), carried)` for each step, while the next one's loads are on their way."""

    def each_step(step, both):
        return loads(jnp.minimum(step + 1, steps - 1)), body(step, *both[0], both[1])

    return lax.fori_loop(0, steps, each_step, (loads(jnp.int32(0)), carried))[1]


def dot(total, a, b):
    """total + a @ b.T"""
    return staged(lambda *pair: wgmma(total, "mk,nk", pair), a, b)


def dot_tf32x3(total, a, b):
    """total + a @ b.T by three TF32 products, which are as accurate as one in float32."""

    def parts(x):
        bits = (lax.bitcast_convert_type(x, jnp.int32) + 0x1000) & -0x2000
        high = jnp.where(jnp.abs(x) < 3.4e38, lax.bitcast_convert_type(bits, jnp.float32), x)
        return high, x - high

    def multiply(a_high, a_low, b_high, b_low):
        small = wgmma(total, "mk,nk", (a_low, b_high), (a_high, b_low))
        # An infinite factor has no low part: its product is the high parts'.
        return wgmma(jnp.where(jnp.abs(small) < math.inf, small, total), "mk,nk", (a_high, b_high))

    return staged(multiply, *parts(a), *parts(b))
