#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "hardware/chip.h"
#include "judge/options.h"
#include "store/archive.h"

namespace kw {

/// The author of an attempt that was broken on purpose starts with this.
inline constexpr std::string_view kFaultAuthor = "fault: ";

/// An archived attempt, read.
struct Record {
  int64_t number = 0;
  Task task;
  std::string code;  ///< the candidate without the rest of a reply; empty if that has no code
  std::string reply;
  std::string author;
  std::optional<int64_t> parent;
  std::string status;
  nlohmann::ordered_json verdict;
  nlohmann::ordered_json environment;
  Rollout rollout;
  std::string feedback;
  int64_t judge_edition = kJudgeEdition;

  bool is_blameless() const { return status == "bad_task" || status == "unsupported"; }
  bool failed() const { return status != "pass" && !is_blameless(); }
  bool is_injected() const { return author.starts_with(kFaultAuthor); }
  /// The GPU or NPU that it ran on; empty for the interpreter.
  std::string accelerator() const;
  /// It passed by kernels of its own.
  bool earned_pass() const;
  /// Its own kernels' share of the time. Untimed, that is known only if it calls no library.
  std::optional<double> coverage() const;
  /// The first release archived a module given to the API without being asked, with its code, weights and token ids.
  bool is_private() const;
  /// Kernelwright wrote it, or took it from a dataset: it is no sample of a model's.
  bool is_by_a_rule() const;
};

Record read_record(Archive& archive, int64_t number);

/// A verdict in words, as a model would be told it: the status and message, each diagnosis, and the log.
std::string feedback_in(const nlohmann::ordered_json& verdict);

/// The cause and the fix of each diagnosis.
std::string advice_in(const nlohmann::ordered_json& verdict);

/// The diagnosis of this kind, or null.
const nlohmann::ordered_json& diagnosis_in(const nlohmann::ordered_json& verdict, std::string_view kind);

/// The GPU that words such as "NVIDIA H100 80GB HBM3" name, or null.
const Chip* gpu_named_in(const std::string& words);

/// The task's file name without its folders and extension.
std::string short_name_of(const Task& task);

}  // namespace kw
