#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "base/text.h"
#include "judge/diagnose/log_symptom.h"
#include "judge/diagnose/msprof.h"

namespace kw {
namespace {

constexpr size_t npos = std::string::npos;
/// A kernel that is shorter is mostly its own start.
constexpr double launch_bound_us = 4;
constexpr double busy_ratio = 0.5;
constexpr double even_enough = 0.75;

struct Pipe {
  std::string_view column;
  std::string_view kind;
  std::string_view work;
  std::string_view fix;
};

constexpr std::array pipes = {
    Pipe{"aic_mac_ratio", "cube_bound", "the cube's multiplications (mac)",
         "That is the pipe to be bound by. Only less work helps: float16 or bfloat16 operands, and no padded tiles."},
    Pipe{"aic_mte2_ratio", "mte2_bound", "loads from memory into L1 (mte2)",
         "Use larger output tiles, so that each operand is loaded fewer times, with rows that are a multiple of 512 "
         "bytes, and order the tiles so that cores share operands in L2."},
    Pipe{"aic_mte1_ratio", "mte1_bound", "moves from L1 to the cube (mte1)",
         "Make the dot's tiles larger and nearer to square, so that each moved operand meets more of the other."},
    Pipe{"aic_fixpipe_ratio", "fixpipe_bound", "the writing of the cube's results (fixpipe)",
         "Add up the whole sum in tl.dot's accumulator, and store it once, in rows that are a multiple of 512 bytes."},
    Pipe{"aic_scalar_ratio", "scalar_bound", "the cube core's scalar unit",
         "Take fewer, larger steps, and move address arithmetic out of the inner loop."},
    Pipe{"aiv_vec_ratio", "vector_bound", "vector arithmetic (vec)",
         "Do less for each element: hoist what a loop does not change, multiply in place of dividing, and avoid casts "
         "and int64."},
    Pipe{"aiv_mte2_ratio", "mte2_bound", "loads from memory into the unified buffer (mte2)",
         "Read each tensor once: fuse the kernel with its neighbours, and load long contiguous rows that are a "
         "multiple of 32 bytes."},
    Pipe{"aiv_mte3_ratio", "mte3_bound", "stores to memory (mte3)",
         "Write less: keep intermediate results in the kernel, and store long contiguous rows that are a multiple of "
         "32 bytes."},
    Pipe{"aiv_scalar_ratio", "scalar_bound", "the scalar unit",
         "Make addresses a start plus strides, with no // or % on a block; cast integers to float32 before comparing "
         "them outside a mask; and take fewer, larger blocks."}};

std::vector<Diagnosis> pipe_diagnosis(const NpuTask& task, const std::string& timing) {
  if (task.unit == "AI_CPU") {
    return {{"on_ai_cpu", "The operator runs on the NPU's general-purpose cores, which are slow.",
             "Give it a type that the vector cores have, such as int32 for int64, or write a kernel for it.", timing}};
  }
  std::multimap<double, const Pipe*, std::greater<>> busiest;
  for (const Pipe& pipe : pipes) {
    const auto ratio = task.ratios.find(std::string(pipe.column));
    if (ratio != task.ratios.end() && ratio->second > 0) busiest.emplace(ratio->second, &pipe);
  }
  if (busiest.empty()) return {};
  const auto [ratio, pipe] = *busiest.begin();
  const std::string evidence = timing + "; " + join(busiest, ", ", [](const auto& entry) {
                                 return fmt::format("{} {:.2f}", entry.second->column, entry.first);
                               });
  const std::string share = fmt::format("{}, at {:.0f}% of the time", pipe->work, 100 * ratio);
  if (task.us < launch_bound_us) {
    return {{"launch_bound",
             fmt::format("The kernel is too short to outweigh its start. Its busiest pipe is {}.", share),
             "Fuse it with its neighbours.", evidence}};
  }
  if (ratio < busy_ratio) {
    return {{std::string(pipe->kind), fmt::format("The pipes mostly wait for each other. The busiest is {}.", share),
             "Let transfers overlap arithmetic: loop over blocks in each program, with multibuffer=True. " +
                 std::string(pipe->fix),
             evidence}};
  }
  return {
      {std::string(pipe->kind), fmt::format("The kernel is bound by {}.", share), std::string(pipe->fix), evidence}};
}

std::vector<Diagnosis> core_diagnosis(const NpuTask& task, int cube_cores) {
  const bool on_cube = task.unit == "AI_CORE" || task.unit == "MIX_AIC";
  if (task.programs == 0 || !(on_cube || task.unit == "AI_VECTOR_CORE" || task.unit == "MIX_AIV")) return {};
  const int cores = on_cube ? cube_cores : 2 * cube_cores;
  const std::string kind = on_cube ? "cube" : "vector";
  const std::string evidence = fmt::format("Block Dim {} on {} {} cores", task.programs, cores, kind);
  std::vector<Diagnosis> found;
  if (task.programs < cores) {
    found.push_back({"idle_cores", fmt::format("{} of the {} {} cores are idle.", cores - task.programs, cores, kind),
                     task.us < launch_bound_us
                         ? "There is too little work to share: fuse the kernel with its neighbours."
                         : fmt::format("Cut the work into at least {0} blocks, and launch {0} programs.", cores),
                     evidence});
  } else if (task.programs > cores) {
    found.push_back({"grid_past_cores", "There are more programs than cores, and each costs a start.",
                     fmt::format("Launch {} programs, and loop over the blocks in each.", cores), evidence});
  }
  if (task.evenness.value_or(1) < even_enough) {
    found.push_back(
        {"uneven_cores", "Most cores finish early, and wait for the slowest.",
         "Use smaller blocks, so that each core gets about as many.",
         fmt::format("the mean core works {:.0f}% as long as the slowest", 100 * task.evenness.value_or(1))});
  }
  return found;
}

int cube_cores_behind(const std::vector<NpuTask>& tasks) {
  std::map<int, size_t> votes;
  for (const Chip& chip : chips()) {
    if (!chip.npu) continue;
    const int cores = chip.npu->cube_cores;
    votes[cores] = std::count_if(tasks.begin(), tasks.end(), [&](const NpuTask& task) {
      const bool fills_them = task.programs == int64_t{task.unit == "AI_VECTOR_CORE" ? 2 : 1} * cores;
      return task.cube_cores ? task.cube_cores == cores : fills_them;
    });
  }
  return std::max_element(votes.begin(), votes.end(), [](auto a, auto b) { return a.second < b.second; })->first;
}

std::string line_around(const std::string& text, size_t at) {
  const size_t start = std::max(text.rfind('\n', at) + 1, at - std::min<size_t>(at, 200));
  return text.substr(start, std::min<size_t>(text.find_first_of("\r\n", at) - start, 400));
}

constexpr std::string_view overflows = " overflow, requires ";

Diagnosis overflow_diagnosis(const std::string& text, double excess) {
  const size_t at = text.find(overflows);
  const std::string_view before = std::string_view(text).substr(0, at);
  const auto [kind, buffer] = before.ends_with("cbuf") ? std::pair{"l1_overflow", "L1"}
                              : before.ends_with("cc") ? std::pair{"l0c_overflow", "L0C"}
                              : before.ends_with("ub") ? std::pair{"ub_overflow", "the unified buffer"}
                                                       : std::pair{"l0_overflow", "one of the cube's buffers"};
  return {kind, fmt::format("The tiles need {:.2f} times the room in {}.", excess, buffer),
          fmt::format("Tiles of 1/{} as many elements would fit; cover the rest in a loop inside the kernel.",
                      std::bit_ceil(static_cast<uint64_t>(std::ceil(excess)))),
          line_around(text, at)};
}

constexpr std::string_view grid_cause = "The grid has more than the 65,535 programs that an NPU takes.";
constexpr std::string_view grid_fix =
    "Launch one program for each core, 40 or 48, and loop in each: for block in range(tl.program_id(0), blocks, "
    "tl.num_programs(0)).";
constexpr std::string_view type_fix = "Use float32, float16, bfloat16 or a signed integer type.";

constexpr std::array log_symptoms = {
    LogSymptom{"can't be greater than UINT16_MAX", "grid_too_large", grid_cause, grid_fix},
    LogSymptom{"grid should be less than 65536", "grid_too_large", grid_cause, grid_fix},
    LogSymptom{"507035", "illegal_address",
               "A vector core raised an exception, most often for an access outside a tensor.",
               "Mask every load and store by the tensor's real extent, with masks of the form offsets < limit."},
    LogSymptom{"is unsupported on Ascend", "unsupported_type", "The NPU has no float64 or FP8.", type_fix},
    LogSymptom{"unexpected type fp8", "unsupported_type", "The NPU has no FP8.", type_fix},
    LogSymptom{"'hf32' on Ascend", "dot_precision", "The NPU has no TF32.",
               R"(Pass input_precision="ieee" to tl.dot, or "hf32" for about TF32's accuracy.)"},
    LogSymptom{"libdevice is empty on Ascend", "no_such_function", "Triton-Ascend has a libdevice of its own.",
               "Take the function from tl.math, or write it with tl.exp and tl.log."},
    LogSymptom{"Keyword argument multibuffer was specified", "wrong_target",
               "The kernel is written for Triton-Ascend, and was compiled for a GPU.", "Pass --target ascend."},
    LogSymptom{"Failed to run BiSheng", "ascend_compile_error", "The makers' compiler cannot lower this kernel.",
               "Simplify the operation that its first error names: fewer axes to a block, addresses that are a start "
               "plus strides, and float32 or int32 values."}};

}  // namespace

std::vector<Diagnosis> diagnose_msprof(const std::vector<NpuTask>& tasks, const Chip* chip) {
  std::map<std::tuple<std::string, std::string, int64_t>, std::vector<NpuTask>> alike;
  for (const NpuTask& task : tasks) alike[{task.name, task.shapes, task.programs}].push_back(task);
  std::multimap<double, const std::vector<NpuTask>*, std::greater<>> slowest;
  for (const auto& [key, runs] : alike) slowest.emplace(merged(runs).us, &runs);
  const int cube_cores = chip != nullptr && chip->npu ? chip->npu->cube_cores : cube_cores_behind(tasks);
  std::vector<Diagnosis> found;
  for (const auto& [us, runs] : slowest) {
    NpuTask task = merged(*runs);
    task.us = us / static_cast<double>(runs->size());
    const std::string timing = fmt::format("{} × {:.4g} us{}{}", runs->size(), task.us,
                                           task.shapes.find_first_of("0123456789") == npos ? "" : " on ",
                                           task.shapes.find_first_of("0123456789") == npos ? "" : task.shapes);
    for (const std::vector<Diagnosis>& some : {pipe_diagnosis(task, timing), core_diagnosis(task, cube_cores)}) {
      for (const Diagnosis& one : some) found.emplace_back(one).kernel = task.name;
    }
  }
  const auto has_pipes = [](const NpuTask& task) {
    return std::any_of(pipes.begin(), pipes.end(),
                       [&](auto& it) { return task.ratios.contains(std::string(it.column)); });
  };
  if (!tasks.empty() && std::none_of(tasks.begin(), tasks.end(), has_pipes)) {
    found.push_back({"no_pipe_counters", "The table does not say how busy the pipes were.",
                     "Profile again with --aic-metrics=PipeUtilization.",
                     "no column such as aiv_vec_ratio has a value"});
  }
  return found;
}

std::optional<double> overflow_excess(const std::string& text) {
  constexpr std::string_view middle = " bits while ";
  const size_t at = text.find(overflows);
  if (at == npos) return std::nullopt;
  char* end = nullptr;
  const auto needed = static_cast<double>(std::strtoll(text.c_str() + at + overflows.size(), &end, 10));
  if (!std::string_view(end).starts_with(middle)) return std::nullopt;
  const auto available = static_cast<double>(std::strtoll(end + middle.size(), nullptr, 10));
  return available > 0 && needed > available ? std::optional(needed / available) : std::nullopt;
}

std::vector<Diagnosis> diagnose_ascend_log(const std::string& text) {
  if (const std::optional<double> excess = overflow_excess(text)) return {overflow_diagnosis(text, *excess)};
  for (const LogSymptom& symptom : log_symptoms) {
    for (size_t at = text.rfind(symptom.phrase); at != npos; at = at == 0 ? npos : text.rfind(symptom.phrase, at - 1)) {
      // An error's code may also be part of some longer number.
      const auto is_digit = [&](size_t place) {
        return place < text.size() && text[place] >= '0' && text[place] <= '9';
      };
      if (is_digit(at) && (is_digit(at - 1) || (at > 0 && text[at - 1] == '.') || is_digit(at + symptom.phrase.size())))
        continue;
      return {{std::string(symptom.kind), std::string(symptom.cause), std::string(symptom.fix), line_around(text, at)}};
    }
  }
  return {};
}

}  // namespace kw
