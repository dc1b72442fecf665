#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kw {

/// Where a language model's attempt stands in a run, and what was said around it. What is not known is empty.
struct Rollout {
  std::string task_id;  ///< the task's name in its own dataset
  std::string run;
  std::optional<int64_t> step;  ///< of training
  std::string group;            ///< the samples that are compared with each other

  std::string prompt;     ///< JSON: a list of all the messages that the model saw, each with `role` and `content`
  std::string reply;      ///< the whole of it, if the candidate is only its code
  std::string reasoning;  ///< if it came apart from the reply

  bool operator==(const Rollout&) const = default;
};

}  // namespace kw
