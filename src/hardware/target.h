#pragma once

#include <string_view>

namespace kw {

/// The language that kernels are written in. With `Fastest`, the task and the chip say which languages there are, and
/// the tuner chooses among them kernel by kernel.
enum class Target { Fastest, Triton, Cuda, Pallas, Ascend };

/// "fastest", "triton", "cuda", "pallas" or "ascend"
std::string_view name_of(Target target);
/// Throws a UserError that lists the names.
Target target_named(std::string_view name);

}  // namespace kw
