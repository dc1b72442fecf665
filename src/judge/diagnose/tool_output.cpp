#include "judge/diagnose/tool_output.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/lines.h"
#include "base/words.h"

namespace kw {
namespace {

constexpr size_t npos = std::string::npos;

std::optional<int> number_before(const std::string& line, std::string_view words) {
  const size_t end = line.find(words);
  if (end == npos || end == 0) return std::nullopt;
  return static_cast<int>(std::strtol(line.c_str() + line.rfind(' ', end - 1) + 1, nullptr, 10));
}

std::optional<int> line_at(const std::string& source, size_t offset) {
  if (offset == npos) return std::nullopt;
  return 1 + static_cast<int>(std::count(source.begin(), source.begin() + static_cast<long>(offset), '\n'));
}

constexpr size_t longest_name = 1000;

std::optional<int> line_of_definition(const std::string& name, const std::string& source) {
  for (size_t at = name.empty() ? npos : source.find(name); at != npos; at = source.find(name, at + 1)) {
    const size_t after = source.find_first_not_of(" \t\n", at + name.size());
    if (at == 0 || is_in_word(source[at - 1]) || after == npos || source[after] != '(') continue;
    const std::string_view before =
        std::string_view(source).substr(at - std::min<size_t>(at, 200), std::min<size_t>(at, 200));
    const size_t marker = before.rfind("__global__");
    if (before.ends_with("def ") || (marker != npos && before.find_first_of(";{", marker) == npos)) {
      return line_at(source, at);
    }
  }
  return std::nullopt;
}

}  // namespace

std::string_view ncu_metrics() {
  return "gpu__time_duration.sum,sm__throughput.avg.pct_of_peak_sustained_elapsed,"
         "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed,sm__warps_active.avg.pct_of_peak_sustained_active,"
         "launch__waves_per_multiprocessor,l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum,"
         "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum,smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct,"
         "smsp__sass_average_data_bytes_per_sector_mem_global_op_st.pct,l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum,"
         "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum";
}

std::vector<KernelProfile> parse_ptxas(const std::string& text) {
  constexpr std::string_view opening = "Compiling entry function '";
  std::vector<KernelProfile> kernels;
  for (const std::string& line : lines_of(text)) {
    if (const size_t found = line.find(opening); found != npos) {
      const size_t start = found + opening.size();
      kernels.push_back({.name = line.substr(start, line.find('\'', start) - start)});
    }
    if (kernels.empty()) continue;
    KernelProfile& kernel = kernels.back();
    if (const auto bytes = number_before(line, " bytes spill stores"))
      kernel.spill_bytes = kernel.spill_bytes.value_or(0) + *bytes;
    if (const auto registers = number_before(line, " registers")) kernel.registers = registers;
  }
  return kernels;
}

std::string base_name(std::string_view kernel) {
  constexpr std::string_view anonymous = "namespace)::";
  std::string name(kernel);
  if (const size_t found = name.find(anonymous); found != npos && found < name.find('<'))
    name.erase(0, found + anonymous.size());
  name.erase(std::min(name.size(), name.find_first_of("<(")));
  return {std::find_if_not(name.rbegin(), name.rend(), is_in_word).base(), name.end()};
}

std::optional<int> line_defining(std::string_view kernel, const std::string& source) {
  for (const std::string_view library : {"at::", "cudnn::", "cublas"}) {
    if (kernel.substr(0, kernel.find('<')).find(library) != npos) return std::nullopt;
  }
  const std::string name = base_name(kernel).substr(0, longest_name);
  if (const std::optional<int> line = line_of_definition(name, source)) return line;
  // Helion, TileLang and CuTe DSL name a kernel after the Python function that it comes from.
  constexpr std::string_view helion = "_helion_";
  constexpr std::string_view cute = "kernel_cutlass_";
  if (name.starts_with(helion)) return line_of_definition(name.substr(helion.size()), source);
  for (size_t end = name.size(); name.starts_with(cute) && end > cute.size(); end = name.rfind('_', end - 1)) {
    if (const auto line = line_of_definition(name.substr(cute.size(), end - cute.size()), source)) return line;
  }
  const size_t suffix = name.rfind("_kernel");
  const bool is_tilelangs =
      suffix != npos && name.find_first_not_of("_0123456789", suffix + 7) == npos && source.find("tilelang") != npos;
  return is_tilelangs ? line_of_definition(name.substr(0, suffix), source) : std::nullopt;
}

std::optional<int> line_of_only_cuda_kernel(const std::string& source) {
  const size_t at = source.find("__global__");
  return at == source.rfind("__global__") ? line_at(source, at) : std::nullopt;
}

std::optional<int> line_quoted_after(const std::string& error, const std::string& log, const std::string& source) {
  const size_t at = error.find("): error") == npos ? npos : log.find(error + '\n');
  const size_t start = at == npos ? npos : log.find_first_not_of(" \n", at + error.size());
  if (start == npos) return std::nullopt;
  return line_at(source, source.find(log.substr(start, log.find('\n', start) - start)));
}

bool is_compile_failure(std::string_view text) {
  constexpr std::array phrases = {"triton.compiler.errors.",  "OutOfResources",           "PTXASError",
                                  "Shared memory size limit", "Error building extension", "Kernel compilation failed"};
  return std::any_of(phrases.begin(), phrases.end(), [&](const char* phrase) { return text.find(phrase) != npos; });
}

std::vector<std::string> library_calls_among(std::vector<std::string> operators) {
  static constexpr std::array<std::string_view, 17> housekeeping = {
      "empty",        "new_",  "zero",          "ones",       "full",          "fill",
      "copy_",        "clone", "_to_copy",      "lift_fresh", "scalar_tensor", "_local_scalar",
      "_unsafe_view", "set_",  "record_stream", "resize_",    "_foreach_copy_"};
  std::erase_if(operators, [](const std::string& name) {
    return std::any_of(housekeeping.begin(), housekeeping.end(), [&](auto prefix) { return name.starts_with(prefix); });
  });
  for (std::string& name : operators) name = "aten." + name.substr(0, 100);
  return operators;
}

}  // namespace kw
