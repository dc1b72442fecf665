#include "judge/diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "judge/msprof.h"
#include "judge/pallas_diagnosis.h"
#include "judge/tool_output.h"

namespace kw {
namespace {

constexpr size_t npos = std::string::npos;

struct Symptom {
  std::string_view kind;
  std::vector<std::string_view> phrases;
  std::string_view cause;
  std::string_view fix;
};

constexpr std::string_view mask_fix =
    "Mask every load and store by the tensor's real extent, check each stride, and compute offsets in int64 if they "
    "can pass 2^31.";

/// The first that matches wins.
const std::vector<Symptom>& symptoms() {
  static const std::vector<Symptom> table = {
      {"shared_memory",
       {"out of resource: shared memory", "uses too much shared data"},
       "The kernel needs more shared memory than one block can have.",
       "Lower num_stages, or halve a block size: each stage holds one tile of every operand."},
      {"too_many_threads",
       {"out of resource: threads", "too many resources requested for launch"},
       "The block has more threads than its registers or the GPU allow.",
       "Lower num_warps."},
      {"warps_not_power_of_two",
       {"num_warps must be a power of 2"},
       "num_warps is not a power of two.",
       "Use 1, 2, 4, 8, 16 or 32."},
      {"range_not_power_of_two",
       {"range must be a power of 2", "must be a power of 2"},
       "A block's extent is not a power of two.",
       "Round it up with triton.next_power_of_2, and mask the excess."},
      {"block_too_large",
       {"exceeds triton maximum tensor numel"},
       "A block has more than 1,048,576 elements.",
       "Use a smaller block, and loop over the rest."},
      {"dot_too_small",
       {"Input shapes should have M >="},
       "An operand of tl.dot is smaller than tensor cores take.",
       "Make the blocks at least 16 along each axis and mask the excess, or multiply and use tl.sum."},
      {"not_constexpr",
       {"must be of type tl.constexpr", "must have type `constexpr"},
       "A block's extent is only known at run time.",
       "Annotate the parameter as tl.constexpr, and pass a power of two."},
      {"global_variable",
       {"Cannot access global variable"},
       "The kernel reads a Python global.",
       "Pass it as an argument, or define it as tl.constexpr(value)."},
      {"shape_mismatch",
       {"Cannot make_shape_compatible", "Cannot broadcast", "are not compatible for matmul",
        "reduction dimensions must agree", "cannot be block type if pointer", "Both inputs must be either 2D or 3D"},
       "Two blocks have shapes that do not fit each other.",
       "Give pointers, masks and values the same shape, adding axes with [:, None] and [None, :]."},
      {"type_mismatch",
       {"must be same dtype", "Loop-carried variable", "Mismatched type for", "Expected dtype",
        "invalid operands of type", "input arg type does not match", "Unsupported ptr type"},
       "A value does not have the type that its use requires.",
       "Convert it with .to(); start a loop's accumulator with its final shape and dtype; compute math functions in "
       "float32."},
      {"no_such_function",
       {"module 'triton.language' has no attribute", "module 'triton.language.math' has no attribute"},
       "triton.language has no such function.",
       "Take tanh, pow, log1p and the like from triton.language.extra.libdevice."},
      {"unsupported_syntax",
       {"unsupported AST node type", "Cannot have `return` statements inside", "unsupported tensor index"},
       "Triton does not compile this piece of Python.",
       "Replace break, continue, early returns and indexing into blocks with masks and tl.where."},
      {"tma_misaligned",
       {"must be 16-byte aligned", "at least 16 bytes in the last dimension", "Last dimension must be contiguous",
        "last dim must be"},
       "A TMA descriptor needs a contiguous last axis, and a base, strides and a block row that are multiples of 16 "
       "bytes.",
       "Pad each row to a multiple of 16 bytes, or use ordinary pointer loads for this tensor."},
      {"grid_too_large",
       {"Triton Error [CUDA]: invalid argument", "invalid configuration argument"},
       "The launch is past the GPU's limits: 65,535 blocks on the grid's second and third axes, 1,024 threads in a "
       "block.",
       "Put the longest extent on the grid's first axis, or fold the axes into one."},
      {"illegal_address",
       {"illegal memory access", "misaligned address"},
       "A kernel touches memory outside its tensors.",
       mask_fix},
      {"cuda_compile_error",
       {"): error: ", "): error #", ": error: "},
       "The CUDA C++ does not compile.",
       "Mend the first error: later ones often follow from it."},
  };
  return table;
}

/// The last line that has `phrase`: a traceback ends in its message, after the source line that raised it.
std::string line_with(const std::string& text, std::string_view phrase, bool last = true) {
  const size_t at = last ? text.rfind(phrase) : text.find(phrase);
  if (at == npos) return "";
  const size_t start = text.find_first_not_of(" =", text.rfind('\n', at) + 1);
  return text.substr(start, std::min<size_t>(text.find('\n', at) - start, 400));
}

void append(std::vector<Diagnosis>& all, const std::vector<Diagnosis>& more) {
  all.insert(all.end(), more.begin(), more.end());
}

double counter(const KernelProfile& kernel, const std::string& name, double otherwise) {
  const auto found = kernel.counters.find(name);
  return found == kernel.counters.end() ? otherwise : found->second;
}

std::optional<Diagnosis> tail_or_tile(const WrongPattern& pattern, int64_t elements) {
  std::string box;
  int64_t volume = 1;
  int partial_axes = 0;
  bool reaches_end = false;
  for (const WrongPattern::Axis& axis : pattern.axes) {
    box += fmt::format("{}{}:{}", box.empty() ? "" : ", ", axis.first, axis.last + 1);
    volume *= axis.last - axis.first + 1;
    if (axis.last - axis.first + 1 == axis.extent) continue;
    ++partial_axes;
    // A tail is what is left after the last whole block.
    reaches_end = axis.first > 0 && axis.last + 1 == axis.extent &&
                  axis.extent - axis.first < int64_t{1} << std::countr_zero(static_cast<uint64_t>(axis.first));
  }
  const int64_t tail = elements - pattern.first;
  const bool flat_tail = pattern.first > 0 && 2 * pattern.count > tail &&
                         tail < int64_t{1} << std::countr_zero(static_cast<uint64_t>(pattern.first));
  const std::string evidence = fmt::format("all {} wrong elements lie in [{}]", pattern.count, box);
  if (flat_tail || (partial_axes == 1 && reaches_end)) {
    return Diagnosis{"wrong_tail", "Only the last, partial block is wrong.",
                     "Size the grid with triton.cdiv, and mask the last block by the real extent.", evidence};
  }
  if (partial_axes > 0 && 2 * volume <= elements && 2 * pattern.count > volume && pattern.count > 1) {
    return Diagnosis{"wrong_tile", "Only one tile is wrong.",
                     "Check how program ids map to tiles, and any branch on the program id.", evidence};
  }
  return std::nullopt;
}

}  // namespace

std::vector<Diagnosis> diagnose_log(const std::string& text, std::optional<int> line) {
  std::vector<Diagnosis> found = diagnose_sanitizer(text);
  for (const KernelProfile& kernel : parse_ptxas(text)) append(found, diagnose_kernel(kernel));
  for (const KernelProfile& kernel : parse_ncu(text)) append(found, diagnose_kernel(kernel));
  if (!found.empty()) return found;
  if (const std::optional<Diagnosis> pallas = diagnose_pallas(text, line)) return {*pallas};
  found = diagnose_ascend_log(text);
  for (Diagnosis& one : found) one.line = line;
  if (!found.empty()) return found;
  for (const Symptom& symptom : symptoms()) {
    for (const std::string_view phrase : symptom.phrases) {
      const std::string evidence = line_with(text, phrase, symptom.kind != "cuda_compile_error");
      if (!evidence.empty())
        return {{std::string(symptom.kind), std::string(symptom.cause), std::string(symptom.fix), evidence, line}};
    }
  }
  return {};
}

std::vector<Diagnosis> diagnose_sanitizer(const std::string& text) {
  const size_t start = text.find("========= Invalid ");
  if (start == npos) return {};
  const std::string report = text.substr(start, 4000);
  const std::string access = line_with(report, "Invalid ", false);
  const std::string place = line_with(report, " at ", false);
  const std::string distance = line_with(report, "nearest allocation", false);
  Diagnosis found{
      "illegal_address",
      fmt::format("A kernel {} memory outside its tensors.", access.find("write") != npos ? "writes" : "reads"),
      std::string(mask_fix), fmt::format("{} {} {}", access, place, distance)};
  if (place.size() > 3) found.kernel = base_name(place.substr(3, place.find("+0x") - 3));
  if (const size_t file = place.rfind(".py:"); file != npos)
    found.line = static_cast<int>(std::strtol(place.c_str() + file + 4, nullptr, 10));
  return {found};
}

std::vector<Diagnosis> diagnose_kernel(const KernelProfile& kernel) {
  std::vector<Diagnosis> found;
  const auto add = [&](const char* kind, const char* cause, const char* fix, const std::string& evidence) {
    found.push_back({kind, cause, fix, evidence, kernel.line, kernel.name});
  };
  // libdevice's trigonometry keeps 32 bytes on the stack without any spill.
  if (kernel.spill_bytes.value_or(0) > 32) {
    add("register_spill", "The kernel's values do not fit in registers, and spill to memory.",
        "Raise num_warps or halve a block size, so that each thread holds less.",
        fmt::format("{} bytes spilled, {} registers a thread", kernel.spill_bytes.value_or(0),
                    kernel.registers.value_or(0)));
  }
  const double conflicts = counter(kernel, "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum", 0);
  const double wavefronts = counter(kernel, "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum", 0);
  if (wavefronts > 1000 && conflicts > 0.3 * wavefronts) {
    add("bank_conflicts", "Threads of a warp hit the same bank of shared memory, and take turns.",
        "Pad each row of the shared tile by one element, or swizzle its index.",
        fmt::format("{:.0f}% of shared-memory wavefronts are conflicts", 100 * conflicts / wavefronts));
  }
  const auto sectors = [&](const char* op) {
    return counter(kernel, fmt::format("l1tex__t_sectors_pipe_lsu_mem_global_op_{}.sum", op), 0);
  };
  for (const auto& [op, word] : {std::pair{"ld", "loaded"}, std::pair{"st", "stored"}}) {
    const double used =
        counter(kernel, fmt::format("smsp__sass_average_data_bytes_per_sector_mem_global_op_{}.pct", op), 100);
    if (used >= 50 || sectors(op) < 1000 || 4 * sectors(op) < sectors("ld") + sectors("st")) continue;
    add("uncoalesced_access", "Neighbouring threads touch addresses that are far apart.",
        "Let the block's fastest index run along the tensor's contiguous axis; transpose tiles after loading them.",
        fmt::format("{:.0f}% of each {} sector is used", used, word));
  }
  const double occupancy = counter(kernel, "sm__warps_active.avg.pct_of_peak_sustained_active", 100);
  if (occupancy < 20 && kernel.roofline_share.value_or(1) < 0.4 &&
      counter(kernel, "gpu__time_duration.sum", 0) > 20'000) {
    const bool small_grid = counter(kernel, "launch__waves_per_multiprocessor", 1) < 0.5;
    add("low_occupancy",
        small_grid ? "The grid is too small to fill the GPU."
                   : "Registers or shared memory leave room for few warps on each multiprocessor.",
        small_grid ? "Use more programs: smaller blocks, or a long loop split among them."
                   : "Use smaller blocks or fewer stages, or more warps in each block.",
        fmt::format("{:.0f}% of warp slots are active, at {:.0f}% of the roofline", occupancy,
                    100 * kernel.roofline_share.value_or(0)));
  }
  return found;
}

std::vector<Diagnosis> diagnose_output(const Measurement& output, const std::optional<WrongPattern>& pattern) {
  const bool is_close = output.difference.unlike_nonfinite == 0 && output.candidate.worst < 0.02 * output.scale.worst;
  if (output.epsilon > 0 &&
      (!pattern || (is_close && 100 * pattern->count > output.elements) ||
       output.candidate.worst < 64 * output.epsilon * output.scale.worst) &&
      output.difference.unlike_nonfinite == 0) {
    return {{"precision", "The answer is close, but less accurate than PyTorch's.",
             "Keep values and sums in float32, add long sums block by block, pass input_precision=\"tf32x3\" or "
             "\"ieee\" to tl.dot, and use exact formulas.",
             fmt::format("the mean error is {:.2g} of the output's size, and PyTorch's is {:.2g}",
                         output.candidate.mean / output.scale.mean, output.reference.mean / output.scale.mean)}};
  }
  if (!pattern) return {};
  const std::string example = fmt::format("{} of {} elements are wrong; element {} is {} instead of {}", pattern->count,
                                          output.elements, pattern->first, pattern->got, pattern->wanted);
  if (pattern->transposed)
    return {{"transposed", "The output is the transpose of the right one.",
             "Swap the row and column strides in the store.", example}};
  if (pattern->nonfinite_share > 0.5) {
    return {
        {"overflow", "The output has NaN or infinity where the reference is finite.",
         "Subtract the maximum before exp, guard divisions and logarithms, and give masked loads a harmless `other`.",
         example}};
  }
  if (const auto found = tail_or_tile(*pattern, output.elements)) return {*found};
  if (pattern->unwritten_share > 0.5) {
    return {{"unwritten", "Part of the output is never written, or is computed from memory that was never written.",
             "Make the grid and the masks cover the whole output, and zero any buffer that is added to.", example}};
  }
  return {{"wrong_values", "The values are wrong, in no pattern that points to indexing.",
           "Compare the formula with the reference step by step, for negative inputs too. Read the weights in forward: "
           "they change after __init__.",
           example}};
}

}  // namespace kw
