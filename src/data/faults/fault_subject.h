#pragma once

#include <string_view>
#include <utility>
#include <vector>

namespace kw {

/// One way to break a kernel: each edit replaces a text that occurs in it once.
struct Fault {
  std::string_view kind;
  std::vector<std::pair<std::string_view, std::string_view>> edits;
};

/// A task, a kernel that passes it, and faults to inject. In all their texts $BLOCK stands for a block size, $WARPS
/// for the warps that suit it, and $LENGTH for an extent that leaves a partial block.
struct FaultSubject {
  std::string_view name;
  std::string_view task;
  std::string_view kernel;
  std::vector<Fault> faults;
  bool needs_gpu = false;  ///< the interpreter cannot run it
};

FaultSubject attention_subject();
FaultSubject rope_subject();
FaultSubject staged_rope_subject();
FaultSubject swiglu_subject();
FaultSubject layer_norm_subject();

}  // namespace kw
