"""What kernels for Mosaic GPU are written with. A file gets a copy of those that it uses."""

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
    first: Any = None  # of its rows, if another warpgroup has the rest

    def halved(self):
        """For values whose rows two warpgroups share."""
        rows = self.shape[0] // 2
        return self if INTERPRET else Tile((rows, *self.shape[1:]), self.layout, warpgroup_id() * rows)

    def along(self, *axes):
        """For values that vary along these axes alone."""
        others = tuple(axis for axis in range(len(self.shape)) if axis not in axes)
        first = self.first if 0 in axes else None
        return Tile(tuple(self.shape[axis] for axis in axes), self.layout.reduce(others), first)

    def holding(self, value):
        return value if INTERPRET else plgpu.layout_cast(value, self.layout)

    def full(self, value):
        return self.holding(jnp.full(self.shape, value))

    def spread(self, value, *axes):
        """Broadcasts a value that has only these axes."""
        return self.holding(lax.broadcast_in_dim(value, self.shape, axes))

    def lanes(self):
        numbers = self.holding(lax.broadcasted_iota(jnp.int32, self.shape, 0))
        return numbers if self.first is None else numbers + self.first

    def load(self, ref):
        return ref[...] if INTERPRET else plgpu.load(ref, layout=self.layout, optimized=False)

    def store(self, ref, value):
        if INTERPRET or not hasattr(plgpu, "store"):
            ref[...] = value
        else:  # JAX 0.12 would refuse a store that fills only part of a line
            plgpu.store(ref, self.holding(value), optimized=False)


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


def wide(x):
    """The same. LLVM would divide numbers that it knows to be small in pairs of 16 bits, and ptxas 12.8 to 13.0 may
    drop a constant from their sums (triton-lang/triton#11581)."""
    return x + lax.optimization_barrier(jnp.int32(0))


def unbounded(x):
    """As `wide`, for an index, which is not negative and so divides faster."""
    return wide(x) & 0x7FFFFFFF


def quotient(x, divisor):
    """LLVM narrows half of a sum too, which it takes for a mean."""
    is_plain_shift = divisor > 2 and divisor.bit_count() == 1
    return x >> divisor.bit_length() - 1 if is_plain_shift else lax.div(unbounded(x), jnp.int32(divisor))


def remainder(x, divisor):
    return x & divisor - 1 if divisor.bit_count() == 1 else lax.rem(unbounded(x), jnp.int32(divisor))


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


def only_read():
    return plgpu.RefType(**({"write": False} if hasattr(plgpu.RefType, "write") else {}))


def gather(ref, tile, offsets, mask=None, other=0, axis=0, run=1):
    """Loads from any offsets, which Pallas cannot. Along `axis` they come in aligned runs, with one mask for each."""
    kind = plgpu.ShapeDtypeStruct(tile.shape, ref.dtype, tile.layout)

    @plgpu.inline_mgpu(arg_types=(only_read(), tile.layout), return_type=kind)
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
