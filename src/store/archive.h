#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "store/database.h"
#include "store/origin.h"
#include "store/rollout.h"

namespace kw {

/// Goes up when the judge learns to refuse answers that it used to pass, so that exports can doubt the earlier passes.
/// The first edition passed a kernel that only copied the library's answer.
inline constexpr int64_t kJudgeEdition = 2;

/// One candidate judged against one task.
struct Attempt {
  std::string task_name;
  std::string task_source;
  std::string task_settings;  ///< JSON: entry point, overrides, precision and mode
  std::string candidate;
  std::string verdict;            ///< JSON
  std::string author;             ///< "compiler", or whom the user named
  std::optional<int64_t> parent;  ///< the attempt that this one follows from
  std::string environment;        ///< JSON: the GPU and versions
  Rollout rollout;
  std::string feedback;  ///< what its author was told of the verdict; empty if that is not known
  int64_t judge_edition = kJudgeEdition;

  bool operator==(const Attempt&) const = default;
};

/// A dataset's file, of which the state folder has a copy.
struct ImportedFile {
  std::string path;    ///< where it was found
  std::string digest;  ///< of its bytes; the copy's name
  std::string format;
  std::string types;  ///< JSON, of its columns
  int64_t rows = 0;   ///< the good ones
};

/// A task that has been run and screened, whether or not it has an attempt.
struct KnownTask {
  std::string name;
  std::string source;
  std::string entry_point;
  Origin origin;
};

/// What verifying a dataset's row came to.
struct RowCheck {
  std::string finding;
  std::string reason;
  std::string verdict;  ///< JSON: the status, device and speedup
};

/// A fault that showed in an attempt. That attempt's parent is the kernel without it.
struct InjectedFault {
  int64_t attempt = 0;
  std::string kind;
  std::string symptom;  ///< the kind of the diagnosis that showed it
  std::string account;  ///< why the change fails
  std::string chip;
  int64_t block = 0;
};

/// Every attempt of every command. Safe to share between threads, and the file between processes.
class Archive {
 public:
  explicit Archive(const std::string& path);

  /// The attempt's number. Once it is returned, the attempt is on disk.
  int64_t add(const Attempt& attempt);
  std::optional<Attempt> find(int64_t id);
  void set_feedback(int64_t id, const std::string& feedback);
  /// The oldest first.
  std::vector<int64_t> attempt_numbers();

  /// Replaces an import of the same path. Files with the same bytes share a copy.
  void add_import(const ImportedFile& file);
  std::vector<ImportedFile> imports();

  /// A task that is known already keeps its name and origin.
  void add_task(const KnownTask& task);
  std::vector<KnownTask> tasks();

  void add_fault(const InjectedFault& fault);
  std::vector<InjectedFault> faults();

  /// JSON about a task's graph, by a key of the caller's.
  std::optional<std::string> facts(const std::string& key);
  void set_facts(const std::string& key, const std::string& facts);

  std::optional<RowCheck> check(const std::string& key);
  void set_check(const std::string& key, const RowCheck& check);

 private:
  std::vector<Database::Row> run(std::string_view sql, const Database::Row& parameters = {});
  int64_t source_id(const std::string& text);
  Database::Value optional_source_id(const std::string& text);

  std::mutex mutex_;
  Database database_;
};

}  // namespace kw
