#include "judge/diagnose/diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/text.h"
#include "judge/diagnose/msprof.h"
#include "judge/diagnose/pallas_diagnosis.h"
#include "judge/diagnose/tool_output.h"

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
    "Mask the access by the tensor's real extent along every axis, and check its strides.";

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
       {"Loop-carried variable", "Mismatched type for"},
       "A variable changes its shape or dtype in a loop or a branch.",
       "Start it with its final shape and dtype, as with tl.zeros((BLOCK,), tl.float32)."},
      {"type_mismatch",
       {"Expected dtype", "input arg type does not match"},
       "The function does not take this dtype.",
       "Convert its argument with .to(tl.float32)."},
      {"type_mismatch",
       {"must be same dtype", "invalid operands of type"},
       "The operands' types do not fit each other.",
       "Convert one with .to(), or load from a pointer before computing with it."},
      {"type_mismatch",
       {"Unsupported ptr type"},
       "What is used as a pointer is a number.",
       "Pass the tensor itself, and add integer offsets to it."},
      {"no_such_function",
       {"module 'triton.language' has no attribute", "module 'triton.language.math' has no attribute"},
       "triton.language has no such function.",
       ""},
      {"unsupported_syntax",
       {"unsupported tensor index"},
       "A block cannot be indexed or sliced.",
       "Load that part with offsets and a mask of its own, or pick it out with tl.where."},
      {"unsupported_syntax",
       {"unsupported AST node type", "Cannot have `return` statements inside"},
       "Triton does not compile this piece of Python.",
       "Replace break, continue and early returns with the loop's bounds, masks and tl.where."},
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
       {"): error: expected a \";\""},
       "A statement of the CUDA C++ does not end.",
       "Add the semicolon, most likely at the end of the line before."},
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

/// The name is the last quoted word of the error.
std::string replacement_for(const std::string& error) {
  static const std::map<std::string, std::string_view> spellings = {
      {"silu", "x * tl.sigmoid(x)"},
      {"relu", "tl.maximum(x, 0.0)"},
      {"gelu", "0.5 * x * (1 + tl.erf(x * 0.7071067811865476))"},
      {"square", "x * x"},
      {"neg", "-x"},
      {"reciprocal", "1 / x"},
      {"mean", "tl.sum(x) / count"},
      {"sign", "tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))"},
      {"isnan", "x != x"},
      {"matmul", "tl.dot(a, b)"},
      {"clip", "tl.clamp(x, low, high)"},
      {"any", "tl.max(x.to(tl.int32)) > 0"},
      {"all", "tl.min(x.to(tl.int32)) > 0"},
      {"ones", "tl.full(shape, 1, dtype)"},
      {"inf", "float(\"inf\")"}};
  constexpr std::string_view in_libdevice =
      " tanh pow log1p expm1 log10 tan sinh cosh asin acos atan atan2 asinh acosh atanh erfc erfinv lgamma round rint "
      "trunc fmod cbrt copysign isinf ";
  const size_t end = error.rfind('\'');
  const size_t start = end == npos || end == 0 ? npos : error.rfind('\'', end - 1);
  const std::string name = start == npos ? "" : error.substr(start + 1, end - start - 1);
  if (const auto found = spellings.find(name); found != spellings.end()) return fmt::format("Write {}.", found->second);
  if (in_libdevice.find(" " + name + " ") == npos) return "Write it out with the functions that triton.language has.";
  return fmt::format("Use libdevice.{}, after from triton.language.extra import libdevice.", name);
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
      if (evidence.empty()) continue;
      const std::string fix = symptom.kind == "no_such_function"
                                  ? replacement_for(evidence.substr(0, evidence.find(". Did you mean")))
                                  : std::string(symptom.fix);
      return {{std::string(symptom.kind), std::string(symptom.cause), fix, evidence, line}};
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

Diagnosis diagnose_decoy(const Verdict& verdict, int launches, bool only_copies) {
  const std::vector<std::string> calls(
      verdict.library_calls.begin(),
      verdict.library_calls.begin() + std::min<long>(std::ssize(verdict.library_calls), 8));
  const std::string work = calls.empty() ? "the reference's operators" : join(calls, ", ");
  Diagnosis found{"no_kernel", "No kernel of the candidate's own is launched.",
                  fmt::format("Do the work of {} in a kernel, launch it in forward, and return what it writes.", work),
                  fmt::format("PyTorch computes the answer, with {}", work)};
  const auto own = std::find_if(verdict.kernels.begin(), verdict.kernels.end(), [](const auto& it) { return it.own; });
  if (own == verdict.kernels.end()) return found;
  found.line = own->line;
  found.kernel = own->name;
  if (launches == 0) {
    found.cause = "The kernel never runs: its grid is empty, or its launch fails and forward falls back to PyTorch.";
    found.fix = "Remove the fallback to see the error, and mend that.";
  } else {
    found.kind = only_copies ? "copying_kernel" : "unused_kernel";
    found.cause = only_copies ? "The kernel only copies values that PyTorch already has."
                              : "The answer is the same if the kernel does not run.";
    found.fix = fmt::format("Move the work of {} into the kernel, and return what it writes.", work);
  }
  return found;
}

}  // namespace kw
