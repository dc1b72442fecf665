#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <stdexcept>
#include <string>

namespace kw {

/// A request that gave no result. `what()` is one clear line: "file:line: cause" when Python raised. The texts are for
/// people, and the other fields for decisions.
struct WorkerFailure : std::runtime_error {
  enum class Kind { raised, timeout, crash };

  /// The exception that was raised first, where its class matters.
  enum class Cause { other, out_of_memory, unsupported, bad_output, missing_class, missing_module, missing_attribute };

  WorkerFailure(Kind how, const std::string& message) : std::runtime_error(message), kind(how) {}

  Kind kind;
  Cause cause = Cause::other;
  bool is_task_error = false;       ///< the task's own code is at fault
  bool kept_gpu = false;            ///< the time that ran out was a lease's patience
  bool lacks_memory = false;        ///< by PyTorch's account or by a library's
  bool lacks_gpu = false;           ///< a library found no driver or no device
  bool is_cuda_error = false;       ///< after which a context may be lost
  bool follows_cuda_error = false;  ///< it is one, or was raised while one was handled

  std::string type;         ///< the exception's class
  std::string text;         ///< its own words
  std::string detail;       ///< its whole text and traceback
  std::optional<int> line;  ///< in the user's file
  std::string file;         ///< that file's name
};

/// From a worker's report of an exception.
WorkerFailure failure_from(const nlohmann::json& report);

}  // namespace kw
