#include "judge/process/worker_failure.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

namespace kw {
namespace {

using Cause = WorkerFailure::Cause;

Cause cause_named(const std::string& exception_class) {
  static const std::map<std::string, Cause> causes{{"OutOfMemoryError", Cause::out_of_memory},
                                                   {"Unsupported", Cause::unsupported},
                                                   {"OutputError", Cause::bad_output},
                                                   {"MissingClass", Cause::missing_class},
                                                   {"ModuleNotFoundError", Cause::missing_module},
                                                   {"AttributeError", Cause::missing_attribute}};
  const auto found = causes.find(exception_class);
  return found == causes.end() ? Cause::other : found->second;
}

bool mentions(std::string_view text, std::initializer_list<std::string_view> phrases) {
  return std::any_of(phrases.begin(), phrases.end(), [&](auto phrase) { return text.find(phrase) != text.npos; });
}

/// CUDA's libraries all reach Python as a RuntimeError, which only their words tell apart.
void read_library_error(WorkerFailure& failure) {
  const std::string_view message = failure.what();
  failure.lacks_memory =
      failure.cause == Cause::out_of_memory || mentions(message, {"out of memory", "_STATUS_ALLOC_FAILED"});
  failure.lacks_gpu = mentions(message, {"no NVIDIA driver", "re-initialize CUDA", "libcuda.so", "No CUDA GPUs",
                                         "CUDA driver", "cudaErrorInsufficientDriver"});
  failure.is_cuda_error = mentions(message, {"CUDA error"});
  failure.follows_cuda_error = mentions(failure.detail, {"CUDA error"});
}

}  // namespace

WorkerFailure failure_from(const nlohmann::json& report) {
  WorkerFailure failure(WorkerFailure::Kind::raised, report.at("message").get<std::string>().substr(0, 2000));
  failure.type = report.at("type");
  failure.cause = cause_named(report.value("cause", failure.type));
  failure.is_task_error = failure.type == "TaskError";
  failure.text = report.at("text").get<std::string>().substr(0, 2000);
  failure.detail = report.at("detail").get<std::string>().substr(0, 20'000);
  if (!report.at("line").is_null()) failure.line = report.at("line").get<int>();
  if (const nlohmann::json file = report.value("file", nlohmann::json()); !file.is_null()) failure.file = file;
  read_library_error(failure);
  return failure;
}

}  // namespace kw
