"""What kernels for Mosaic GPU are written with. A file gets a copy of those that it uses."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector

INTERPRET = False  # each file has its own


def launch(kernel, results, programs, warpgroups=1, barriers=False):
    """A function of the operands. The first results may be arrays already, which are written in place."""
    kept = [result for result in results if not isinstance(result, jax.ShapeDtypeStruct)]

    def interpreted(*operands):
        return pl.pallas_call(
            lambda *refs: kernel(*refs[: len(operands)], *refs[-len(results) :]),
            [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results],
            grid=(programs, warpgroups),
            input_output_aliases={len(operands) + i: i for i in range(len(kept))},
            interpret=True,
        )(*operands, *kept)

    def compiled(*operands):
        refs = [jax.new_ref(array) for array in kept]
        made = plgpu.kernel(
            kernel,
            out_type=results[len(kept) :],
            grid=(programs,),
            grid_names=("program",),
            **({"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}),
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=not barriers
            ),
        )(*operands, *refs)
        return [*map(jax.freeze, refs), *made]

    return interpreted if INTERPRET else compiled


def program_id():
    return pl.program_id(0) if INTERPRET else lax.axis_index("program")


def warpgroup_id():
    return pl.program_id(1) if INTERPRET else lax.axis_index("warpgroup")


class Tile(NamedTuple):
    """The shape of some values, and how a warpgroup's 128 threads hold their elements."""

    shape: tuple[int, ...]
    layout: Any = plgpu.Layout.WGMMA

    def along(self, *axes):
        """For values that vary along these axes alone."""
        others = tuple(axis for axis in range(len(self.shape)) if axis not in axes)
        return Tile(tuple(self.shape[axis] for axis in axes), self.layout.reduce(others))

    def holding(self, value):
        return value if INTERPRET else plgpu.layout_cast(value, self.layout)

    def full(self, value):
        return self.holding(jnp.full(self.shape, value))

    def spread(self, value, *axes):
        """Broadcasts a value that has only these axes."""
        return self.holding(lax.broadcast_in_dim(value, self.shape, axes))

    def lanes(self):
        return self.holding(lax.broadcasted_iota(jnp.int32, self.shape, 0))

    def load(self, ref):
        return ref[...] if INTERPRET else plgpu.load(ref, layout=self.layout, optimized=False)


def threads(shape, warps, lanes, runs):
    """On each axis, a thread holds `runs` neighbours, and so many `lanes` and `warps` lie side by side."""

    def dims(counts, level, total):
        found = [axis - level * len(shape) for axis, count in enumerate(counts) if count > 1]
        return (*([plgpu.Replicated(total // math.prod(counts))] if math.prod(counts) < total else []), *found)

    tiles = [tuple(map(math.prod, zip(*levels, strict=True))) for levels in ((warps, lanes, runs), (lanes, runs))]
    found = mgpu.TiledLayout(
        plgpu.Tiling((*tiles, runs)), dims(warps, 3, 4), dims(lanes, 2, 32), -1, _check_canonical=False
    )
    found = found.canonicalize()
    return Tile(shape, plgpu.Layout.TILED(found.tiling, found.warp_dims, found.lane_dims, found.vector_dim))


def load_one(ref, offset, mask=True, other=0):
    return jnp.where(mask, ref[place_of(ref, offset)], jnp.asarray(other, ref.dtype))


def store_one(ref, offset, value, mask=True):
    @pl.when(mask)
    def _():
        ref[place_of(ref, offset)] = value


def place_of(ref, offset):
    return tuple(offset // math.prod(ref.shape[axis + 1 :]) % size for axis, size in enumerate(ref.shape))


def thread_runs(tile, axis, run):
    """The numbers of a thread's elements, in rows of `run` neighbours along an axis."""
    layout = tile.layout.to_mgpu()
    registers = layout.registers_shape(tile.shape)
    numbers = numpy.arange(math.prod(registers) * layout.vector_length).reshape(*registers[:-1], -1)
    order = numpy.argsort(layout.tiling.tile_dimension(axis), kind="stable")
    return numbers.transpose(order).reshape(-1, run).tolist()


def thread_elements(array):
    found = []
    array.foreach(lambda element, _: found.append(element))
    return found


def gather(ref, tile, offsets, mask=None, other=0, axis=0, run=1):
    """Loads from any offsets, which Pallas cannot. Along `axis` they come in aligned runs, with one mask for each."""
    kind = plgpu.ShapeDtypeStruct(tile.shape, ref.dtype, tile.layout)
    read = plgpu.RefType(**({"write": False} if jax.__version_info__ >= (0, 12) else {}))

    @plgpu.inline_mgpu(arg_types=(read, tile.layout), return_type=kind)
    def loaded(_, memory, offsets):
        flat, places, found = mgpu.memref_reshape(memory, (math.prod(ref.shape),)), thread_elements(offsets), {}
        for numbers in thread_runs(tile, axis, run):
            at = [arith.index_cast(ir.IndexType.get(), places[numbers[0]])]
            if run == 1:
                found[numbers[0]] = memref.load(flat, at)
                continue
            whole = vector.load(
                ir.VectorType.get([run], flat.type.element_type), flat, at, alignment=run * ref.dtype.itemsize
            )
            found.update({number: vector.extract(whole, [], [i]) for i, number in enumerate(numbers)})
        elements = (found[number] for number in sorted(found))
        is_signed = None if jnp.issubdtype(ref.dtype, jnp.floating) else ref.dtype != bool
        return offsets.foreach(lambda *_: next(elements), create_array=True, is_signed=is_signed)

    offsets = offsets if mask is None else jnp.where(mask, offsets, 0)
    values = ref[...].reshape(-1)[offsets] if INTERPRET else loaded(ref, offsets)
    return values if mask is None else jnp.where(mask, values, jnp.asarray(other, ref.dtype))


def scatter(ref, tile, offsets, values, mask=None, axis=0, run=1):
    """Stores to any offsets, as `gather` loads."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[tile.layout] * (2 if mask is None else 3)))
    def store(_, memory, *arrays):
        flat = mgpu.memref_reshape(memory, (math.prod(ref.shape),))
        places, elements, *masks = map(thread_elements, arrays)
        for numbers in thread_runs(tile, axis, run):
            at = [arith.index_cast(ir.IndexType.get(), places[numbers[0]])]
            with mgpu.when(masks[0][numbers[0]] if masks else mgpu.c(1, ir.IntegerType.get_signless(1))):
                if run == 1:
                    memref.store(elements[numbers[0]], flat, at)
                else:
                    kind = ir.VectorType.get([run], flat.type.element_type)
                    whole = vector.from_elements(kind, [elements[number] for number in numbers])
                    vector.store(whole, flat, at, alignment=run * ref.dtype.itemsize)

    if INTERPRET:
        offsets = offsets if mask is None else jnp.where(mask, offsets, ref.size)
        ref[...] = ref[...].reshape(-1).at[offsets].set(values, mode="drop").reshape(ref.shape)
    else:
        store(ref, offsets, values, *([] if mask is None else [mask]))


def swizzled(shape, dtype, swizzle):
    """Shared memory as wgmma reads it."""
    transforms = plgpu.TilingTransform((8, swizzle // dtype.itemsize)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def wgmma(total, form, *pairs):
    """`total` plus the products of matrices in shared memory. Two warpgroups each take half the left ones' rows."""
    rows, row_axis = total.shape[0], form.index("m")

    def own(a):
        if a.shape[row_axis] == rows:
            return a
        start = warpgroup_id() * rows
        if INTERPRET:
            return lax.dynamic_slice_in_dim(a, start, rows, row_axis)
        return a.at[pl.ds(start, rows)] if row_axis == 0 else a.at[:, pl.ds(start, rows)]

    def add(sums):
        for a, b in pairs:
            a = own(a) if row_axis == 0 else own(a).transpose((1, 0))
            plgpu.wgmma(sums, a, b if form.endswith("kn") else b.transpose((1, 0)))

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


def copy_out(window, value, swizzle, warpgroups=1):
    """Stores through shared memory and TMA, in whole lines: a thread holds only two neighbours of a product."""

    def run(buffers):
        buffer = buffers.at[0 if warpgroups == 1 else warpgroup_id()]
        buffer[...] = value
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, window)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    if INTERPRET:
        window[...] = value
    else:
        buffers = swizzled((warpgroups, *value.shape), value.dtype, swizzle)
        pl.run_scoped(run, buffers, collective_axes=() if warpgroups == 1 else "warpgroup")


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


def round_even(x):
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def floor(x):
    return jnp.where(round_even(x) > x, round_even(x) - 1.0, round_even(x))


def ceil(x):
    return -floor(-x)


def round_down(x):
    """Towards zero."""
    return jnp.where(x < 0.0, ceil(x), floor(x))


def log1p(x):
    """The quotient makes up for the rounding of 1 + x."""
    rounded = lax.optimization_barrier(1.0 + x) if INTERPRET else 1.0 + x
    return jnp.where((rounded == 1.0) | (x == math.inf), x, jnp.log(rounded) * (x / (rounded - 1.0)))


def expm1(x):
    """The quotient makes up for the rounding of exp(x)."""
    power = lax.optimization_barrier(jnp.exp(x)) if INTERPRET else jnp.exp(x)
    near = jnp.where(power == 1.0, x, (power - 1.0) * (x / jnp.log(power)))
    return jnp.where(jnp.abs(x) < 1.0, near, power - 1.0)
