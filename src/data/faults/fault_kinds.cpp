#include "data/faults/fault_kinds.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "data/hearing.h"
#include "data/json_view.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr FaultKind kKinds[] = {
    {"tail_mask", "", "The block reaches past the tensor's edge, and a mask does not stop it there."},
    {"short_grid", "", "The grid is too short, so no program takes the last block."},
    {"short_loop", "", "The loop ends early, and leaves out its last block."},
    {"stride", "", "An offset uses a stride that is not the tensor's."},
    {"causal_boundary", "", "The causal mask is off by one, so each query sees the next key."},
    {"missing_rescale", "", "The accumulator is not rescaled when the running maximum grows."},
    {"unstable_softmax", "", "The maximum is not subtracted, so the exponentials leave the range of their type."},
    {"rotation_sign", "", "One half is rotated the wrong way."},
    {"missing_scale", "", "One product of FP8 values is not scaled."},
    {"fp8_format", "", "The operands are rounded to E5M2, which has one bit less than the reference's E4M3."},
    {"padding_counted", "", "Masked lanes load zero, which is not zero once the mean is subtracted."},
    {"sample_variance", "", "The variance is divided by one less than the width."},
    {"missing_bias", "", "The bias is left out, which shows only once it is no longer zero."},
    {"low_precision", "", "A float32 value passes through float16."},
    {"off_by_one", "", "A bound lets one position too many through."},
    {"wrong_sign", "", "A term has the wrong sign."},
    {"dropped_term", "", "A term of a sum is left out."},
    {"dropped_factor", "", "A factor or a divisor is left out."},
    {"wrong_identity", "", "A maximum or minimum starts from zero, or pads with it, in place of an infinity."},
    {"lost_accumulator", "", "Each step of the loop replaces the running sum instead of adding to it."},
    {"wrong_block_index", "",
     "The program's number is left out of an offset, so several programs take the same block."},
    {"tf32_dot", "", "The dot takes its default precision, which truncates float32 operands to TF32."},
    {"missing_barrier", "", "Threads use shared memory before the others have finished with it."},
    {"oversized_tile", "shared_memory", "The tiles of all the pipeline's stages do not fit in shared memory together."},
    {"too_many_stages", "shared_memory", "Each stage of the pipeline holds its own tiles in shared memory."},
    {"huge_block", "block_too_large", "One block is asked to hold far more than a program can."},
    {"spill", "register_spill", "One warp holds a whole large block, which is more than 255 registers a thread."},
    {"misaligned_descriptor", "tma_misaligned", "The rows are not padded, so their stride is no multiple of 16 bytes."},
    {"bank_conflict", "bank_conflicts", "The tile is not swizzled, so a column of it lies in a single bank."},
    {"uncoalesced", "uncoalesced_access", "Neighbouring lanes of a warp take elements that are far apart in memory."},
    {"small_dot", "dot_too_small", "The block of the summed axis is shorter than one tensor-core instruction."},
    {"odd_block", "range_not_power_of_two",
     "Triton's blocks have such extents only, with a mask for what is past the data."},
    {"odd_warps", "warps_not_power_of_two", "The launch asks for a number of warps that no layout has."},
    {"runtime_block", "not_constexpr", "A block size is passed as an ordinary argument."},
    {"python_global", "global_variable", "A constant of the module is a plain Python number."},
    {"scalar_pointer", "shape_mismatch", "The pointer lacks its block of offsets, which the mask has."},
    {"wrong_broadcast", "shape_mismatch", "An index runs along the wrong axis of the block."},
    {"missing_semicolon", "cuda_compile_error", "A statement lacks its semicolon."},
    {"oversized_block", "ub_overflow", "A block's values do not fit in a core's unified buffer together."},
    {"mixed_types", "type_mismatch", "Two values that must have one type do not."},
    {"missing_function", "no_such_function", "The function is PyTorch's or NumPy's, not Triton's."},
    {"python_syntax", "unsupported_syntax", "The construct is legal Python, but has no meaning in a kernel."},
};

}  // namespace

const FaultKind& fault_kind_named(std::string_view name) {
  for (const FaultKind& kind : kKinds) {
    if (kind.name == name) return kind;
  }
  throw UserError(fmt::format("unknown kind of fault '{}': choose from {}", name,
                              join(kKinds, ", ", [](const FaultKind& kind) { return kind.name; })));
}

std::string symptom_in(const Json& verdict, const FaultKind& kind) {
  for (const Json& diagnosis : value_at(verdict, "diagnosis")) {
    std::string found = text_at(diagnosis, "kind");
    if (kind.symptom.empty() ? is_wrong_output(found) : found == kind.symptom) return found;
  }
  return "";
}

}  // namespace kw
