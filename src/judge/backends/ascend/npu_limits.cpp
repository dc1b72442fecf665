#include "judge/backends/ascend/npu_limits.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

#include "base/text.h"
#include "judge/backends/ascend/npu_buffers.h"

namespace kw {
namespace {

constexpr int64_t longest_extent = int64_t{1} << 20;

struct Buffer {
  std::string_view kind;
  std::string_view name;
  int64_t BufferUse::*used;
  int64_t NpuLimits::*size;
};

constexpr std::array buffers = {
    Buffer{"ub_overflow", "the unified buffer", &BufferUse::unified, &NpuLimits::unified_buffer_bytes},
    Buffer{"l1_overflow", "L1, which holds a dot's operands", &BufferUse::l1, &NpuLimits::l1_bytes},
    Buffer{"l0c_overflow", "L0C, which holds a dot's result", &BufferUse::l0c, &NpuLimits::l0c_bytes}};

NpuLimits limits_of(const Chip& chip) { return chip.npu.value_or(NpuLimits{}); }

Diagnosis about(const TracedLaunch& launch, std::string_view kind, std::string cause, std::string fix,
                std::string evidence) {
  return {std::string(kind),   std::move(cause),   std::move(fix),
          std::move(evidence), launch.kernel.line, launch.kernel.name};
}

bool fits(const BufferUse& use, const NpuLimits& limits) {
  return std::all_of(buffers.begin(), buffers.end(), [&](const Buffer& it) { return use.*it.used <= limits.*it.size; });
}

/// "BLOCK=8192 in place of 65536", by the constexpr arguments that have each extent.
std::string spelled(const TracedLaunch& launch, const Resizing& sizes) {
  std::vector<std::string> changes;
  for (const auto& [from, to] : sizes) {
    std::vector<std::string> names;
    for (const auto& [name, value] : launch.kernel.settings) {
      if (value == from) names.push_back(name);
    }
    changes.push_back(
        fmt::format("{}{} in place of {}", names.empty() ? "a block of " : join(names, "=") + "=", to, from));
  }
  return join(changes, " and ");
}

int cores_for(const BufferUse& use, const Chip& chip) { return use.l0c > 0 ? limits_of(chip).cube_cores : chip.cores; }

std::string grid_stride_fix(int cores) {
  return fmt::format(
      "Launch {} programs, one for each core, and loop in each: for block in range(tl.program_id(0), blocks, "
      "tl.num_programs(0)).",
      cores);
}

Diagnosis oversized_grid(const TracedLaunch& launch, const Chip& chip) {
  const NpuLimits limits = limits_of(chip);
  const BufferUse use = buffer_use(launch, limits, {}, false);
  std::string fix = grid_stride_fix(cores_for(use, chip));
  const auto factor = static_cast<int64_t>(std::bit_ceil<uint64_t>((launch.programs - 1) / limits.most_programs + 1));
  if (use.longest_extent > 0 && factor <= longest_extent / use.longest_extent) {
    const Resizing larger{{use.longest_extent, use.longest_extent * factor}};
    if (fits(buffer_use(launch, limits, larger, true), limits)) {
      fix += fmt::format(" Or {} would fit too, in {} programs.", spelled(launch, larger),
                         (launch.programs - 1) / factor + 1);
    }
  }
  return about(launch, "grid_too_large",
               fmt::format("The grid has {} programs, and the {} takes at most {}.", launch.programs, chip.name,
                           limits.most_programs),
               fix, fmt::format("{} programs", launch.programs));
}

std::string lacking_type(const TracedLaunch& launch, const NpuLimits& limits) {
  for (const std::string& pointer : launch.pointers) {
    if (pointer == "*u16" || pointer == "*u32" || pointer == "*u64") return "uint" + pointer.substr(2);
  }
  for (const TracedType& value : launch.values) {
    if (value.element == "f64" && !limits.has_float64) return "float64";
    if (value.element.starts_with("f8")) return "FP8";
  }
  for (const TracedOperation& operation : launch.operations) {
    const auto is_long = [&](size_t value) { return launch.values[value].element == "i64"; };
    if (operation.name.starts_with("tt.atomic") &&
        std::any_of(operation.results.begin(), operation.results.end(), is_long)) {
      return "int64 atomics";
    }
  }
  return "";
}

}  // namespace

TracedType traced_type(std::string_view text) {
  constexpr std::string_view opening = "tensor<";
  if (!text.starts_with(opening) || !text.ends_with('>')) return {{}, std::string(text)};
  TracedType type;
  const char* at = text.data() + opening.size();
  const char* end = text.data() + text.size() - 1;
  int64_t room = longest_extent;
  for (int64_t extent = 0; at < end; room /= type.shape.back()) {
    const auto [next, error] = std::from_chars(at, end, extent);
    if (error != std::errc() || *next != 'x') break;
    type.shape.push_back(std::clamp<int64_t>(extent, 1, room));
    at = next + 1;
  }
  type.element.assign(at, end);
  return type;
}

std::vector<Diagnosis> npu_refusals(const TracedLaunch& launch, const Chip& chip) {
  std::vector<Diagnosis> found;
  if (const std::string type = lacking_type(launch, limits_of(chip)); !type.empty()) {
    found.push_back(about(launch, "unsupported_type", fmt::format("The {} has no {}.", chip.name, type),
                          "Use float32, float16, bfloat16 or a signed integer type, and int32 for atomics.", type));
  }
  if (launch.programs > limits_of(chip).most_programs) found.push_back(oversized_grid(launch, chip));
  if (launch.programs <= 0) {
    found.push_back(about(launch, "empty_grid", "The grid is empty, which an NPU refuses.",
                          "Skip the launch when there is nothing to do.", "0 programs"));
  }
  return found;
}

std::string smaller_tiles(const TracedLaunch& launch, const Chip& chip, double excess) {
  const NpuLimits limits = limits_of(chip);
  const auto total = [](const BufferUse& use) { return static_cast<double>(use.unified + use.l1 + use.l0c); };
  // The loop that smaller tiles need doubles what moves, so they are sized as if it were there.
  BufferUse use = buffer_use(launch, limits, {}, true);
  const double most = total(use) / excess;
  Resizing sizes;
  while (!fits(use, limits) || total(use) > most) {
    if (use.longest_extent == 0) return "Hold fewer tiles at once: split the kernel in two.";
    int64_t& size = sizes.try_emplace(use.longest_extent, use.longest_extent).first->second;
    size = static_cast<int64_t>(std::bit_floor<uint64_t>(size - 1));
    use = buffer_use(launch, limits, sizes, true);
  }
  return fmt::format("{} would fit; cover the rest in a loop inside the kernel.", spelled(launch, sizes));
}

std::vector<Diagnosis> npu_overflows(const TracedLaunch& launch, const Chip& chip) {
  const NpuLimits limits = limits_of(chip);
  const BufferUse use = buffer_use(launch, limits, {}, false);
  std::vector<Diagnosis> found;
  for (const Buffer& buffer : buffers) {
    if (use.*buffer.used <= limits.*buffer.size) continue;
    found.push_back(about(launch, buffer.kind,
                          fmt::format("The tiles need about {} KB of {}, and a core has {} KB.", use.*buffer.used >> 10,
                                      buffer.name, limits.*buffer.size >> 10),
                          smaller_tiles(launch, chip, 1),
                          fmt::format("{} bytes, estimated from the traced kernel with multibuffering {}",
                                      use.*buffer.used, launch.multibuffer ? "on" : "off")));
  }
  return found;
}

std::vector<Diagnosis> npu_advice(const TracedLaunch& launch, const Chip& chip) {
  const NpuLimits limits = limits_of(chip);
  const BufferUse use = buffer_use(launch, limits, {}, false);
  std::vector<Diagnosis> found;
  if (const int cores = cores_for(use, chip); launch.programs > cores) {
    found.push_back(about(launch, "grid_past_cores", "There are more programs than cores, and each costs a start.",
                          grid_stride_fix(cores), fmt::format("{} programs on {} cores", launch.programs, cores)));
  }
  if (use.padded_row_bytes > 0) {
    found.push_back(
        about(launch, "unaligned_axis", "A tile's last axis is padded, which wastes buffer and transfers.",
              fmt::format("Make it a multiple of {} bytes, or put a longer axis last.", limits.vector_row_bytes),
              fmt::format("rows of {} bytes", use.padded_row_bytes)));
  }
  return found;
}

}  // namespace kw
