#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "search/writing/writing.h"

namespace kw {

namespace {

constexpr std::string_view kPrompt =
    R"(Rewrite this PyTorch module with Triton kernels so that its forward pass is as fast as possible on {device}.

```python
{task}
```

{execution}
{examples}
Your file is run and checked:
- It defines `class {class}`, with the same constructor arguments, parameter and buffer names, and results.
- It must be as accurate as PyTorch on any values of these shapes, with any weights.
- Your own kernels must produce the result. Do not change the inputs or keep results between calls.
{start}
Reply with the whole file in one fenced Python block.)";

constexpr std::string_view kOnGpu =
    R"(How the GPU runs a kernel: the programs of a grid run side by side on many multiprocessors and cannot wait for each other. Each works on blocks whose extents are powers of two, held in registers, with masks for the edges. Most kernels are bound by memory, so fuse operators to read and write each tensor once, and have neighbouring lanes touch neighbouring addresses. `tl.dot` uses the tensor cores, wants blocks of at least 16 by 16, and truncates float32 to TF32 unless `input_precision` says otherwise. Blocks that are too large spill registers or exceed shared memory. Each launch costs several microseconds.)";

constexpr std::string_view kOnNpu =
    R"(How the NPU runs a kernel: it is written in Triton and compiled by Triton-Ascend; import `torch_npu`, and tensors are on the device `npu`. There are no threads or warps. The chip has 40 or 48 vector cores and half as many cube cores, and each runs one program at a time, so launch at most one program for each vector core, or for each cube core if the kernel has a `tl.dot`, and loop inside it: `for block in range(tl.program_id(0), blocks, tl.num_programs(0))`. A grid of more than 65,535 programs is refused. All that a vector core works on must fit in its 192 KB unified buffer, where every block that is loaded or stored in a loop is held twice, so that transfers overlap arithmetic. Use the largest `tl.constexpr` blocks that fit, about 4,096 to 8,192 float32 elements; they need not be powers of two. Make a block's last axis the contiguous one, and a multiple of 32 bytes, or of 512 beside a `tl.dot`. Addresses that are not a start plus strides, and integer comparisons outside masks, run one element at a time. There is no float64, FP8 or unsigned type past 8 bits, and `input_precision` is "ieee" or "hf32".

If the feedback has a profile from msprof, it names the busiest pipe: mte2 loads, mte3 stores, vec is vector arithmetic, mac is the cube, and scalar is addressing and whatever could not be vectorised. Change what that pipe waits for.)";

constexpr std::string_view kPallasPrompt =
    R"(Rewrite this JAX code with Pallas kernels so that it is as fast as possible on {device}.

```python
{task}
```

{execution}
{examples}
Your file is run and checked:
- It defines `{class}`, which takes the same arguments and gives the same results. A class also has the same constructor arguments and attributes.
- It is traced once under `jax.jit`, and is timed against the task under `jax.jit`. Do not pass `interpret=True`.
- It must be as accurate as JAX on any values of these shapes. Leave the precision of a dot as it is set.
- Your own kernels must produce the result.
{start}
Reply with the whole file in one fenced Python block.)";

constexpr std::string_view kPallasOnGpu =
    R"(How the GPU runs a kernel: `pl.pallas_call(kernel, out_shape, grid=, in_specs=, out_specs=, compiler_params=plgpu.CompilerParams(num_warps=, num_stages=))`, with `from jax.experimental.pallas import triton as plgpu`. The programs of a grid run side by side and cannot wait for each other, and there is no scratch memory: loop with `lax.fori_loop` over `ref[pl.ds(start, size)]` and carry the totals. A `pl.BlockSpec(block_shape, index_map)` gives each program its block, and the index map counts in blocks. Every value's sizes are powers of two, with at most 1,048,576 elements and far fewer for speed. Nothing clips a block to its array: mask the edges with `plgpu.load(ref, mask=, other=)` and `plgpu.store(ref, value, mask=)`; `pl.load` and `pl.store` no longer exist. Most kernels are bound by memory, so fuse operators to read and write each array once. A dot wants blocks of at least 16 by 16.)";

constexpr std::string_view kMosaicOnGpu =
    R"(How the GPU runs a kernel: `plgpu.kernel(kernel, out_type=, grid=, grid_names=, scratch_types=)`, with `from jax.experimental.pallas import mosaic_gpu as plgpu`; this JAX has no Triton back end. A program is one warpgroup of 128 threads, and finds its place with `lax.axis_index(name)`. Its refs are whole arrays in global memory: read and write slices of them, `ref[pl.ds(start, size)]`, whose size is a multiple of 128. There are no masks and no indexing by arrays. `plgpu.emit_pipeline(body, grid=, in_specs=, out_specs=, max_concurrent_steps=)` copies blocks to shared memory and back by TMA, ahead of the step that needs them. A product is `plgpu.wgmma(acc, a, b)`, on blocks in shared memory and an accumulator `plgpu.ACC((rows, columns), jnp.float32)` with a multiple of 64 rows; there is no `jnp.dot` in a kernel. Most kernels are bound by memory, so fuse operators to read and write each array once.)";

constexpr std::string_view kPallasOnTpu =
    R"(How the TPU runs a kernel: `pl.pallas_call(kernel, out_shape, grid=, in_specs=, out_specs=, scratch_shapes=, compiler_params=pltpu.CompilerParams(dimension_semantics=))`, with `from jax.experimental.pallas import tpu as pltpu`. There are no threads. The grid's steps run in order, the last axis fastest, and a `pl.BlockSpec(block_shape, index_map)` copies each step's block into VMEM while the step before it computes; the index map counts in blocks. A block's last two sizes must be multiples of 8 and 128, or the array's own. VMEM holds two of every block, in 16 MiB unless `vmem_limit_bytes` asks for more, so use large blocks that fit. To sum over an axis, put it last in the grid, mark it "arbitrary", and keep the total in `pltpu.VMEM` scratch memory that `@pl.when(pl.program_id(axis) == 0)` clears. What a last block holds past the array's end is garbage: keep it out of sums with `jnp.where`. There is no indexing by arrays, sort, cumsum, float16 or float64; rows are gathered by index maps, through `pltpu.PrefetchScalarGridSpec`.)";

std::string_view execution_of(const Assignment& assignment) {
  if (assignment.target == Target::Pallas) {
    if (assignment.device.find("TPU") != std::string::npos) return kPallasOnTpu;
    return assignment.has_pallas_triton ? kPallasOnGpu : kMosaicOnGpu;
  }
  return assignment.target == Target::Ascend ? kOnNpu : kOnGpu;
}

std::string start_of(const Assignment& assignment, size_t feedback_bytes) {
  if (!assignment.start) return "";
  const Draft& start = *assignment.start;
  return fmt::format(
      "\n{}\n\n```python\n{}\n```\n\nThe judge said:\n{:.{}}\n",
      start.appraisal.passes ? "This version is right. Write a faster one." : "This version fails. Mend it.",
      start.code, start.appraisal.feedback, feedback_bytes);
}

}  // namespace

std::string prompt_for(const Assignment& assignment, size_t feedback_bytes) {
  const std::array<std::pair<std::string_view, std::string>, 6> fields{
      {{"{task}", assignment.task},
       {"{class}", assignment.class_name},
       {"{device}", assignment.device},
       {"{execution}", std::string(execution_of(assignment))},
       {"{examples}", assignment.examples},
       {"{start}", start_of(assignment, feedback_bytes)}}};
  // One pass, so that braces in the task stay as they are.
  std::string text;
  const std::string_view built_in = assignment.target == Target::Pallas ? kPallasPrompt : kPrompt;
  for (std::string_view rest = assignment.prompt.empty() ? built_in : assignment.prompt; !rest.empty();) {
    const auto* field =
        std::find_if(fields.begin(), fields.end(), [&](auto& it) { return rest.starts_with(it.first); });
    text += field == fields.end() ? rest.substr(0, 1) : field->second;
    rest.remove_prefix(field == fields.end() ? 1 : field->first.size());
  }
  return text;
}

}  // namespace kw
