#pragma once

#include <string>
#include <vector>

#include "hardware/target.h"
#include "judge/options.h"

// What can be read from a task's or a candidate's text, and the same task in another dialect.
namespace kw {

/// The task as it was judged: its overrides are written in, and a last line states its precision and mode.
std::string settled_text(const Task& task);

/// The class that the task is about.
std::string entry_point_in(const Task& task);

/// With `get_init_inputs` returning `[args, kwargs]`.
std::string in_kernelbook_dialect(const std::string& text);

/// With or without `import torch_npu`.
std::string in_ascend_dialect(const std::string& text, bool for_ascend);

/// The PyTorch operators that the model calls, each once and in order: "nn.Conv2d", "F.gelu", "torch.Tensor.flip".
/// Python's own operators are not among them.
std::vector<std::string> operators_in(const std::string& text);

/// Whether it imports the package, or anything from it.
bool imports(const std::string& text, std::string_view package);

/// The language of a candidate's kernels. A file that mixes Triton and CUDA C++ counts as CUDA.
Target target_in(const std::string& candidate);

/// As a prompt names it.
std::string language_of(Target target);

}  // namespace kw
