#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "store/database.h"

namespace kw {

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

  bool operator==(const Attempt&) const = default;
};

/// Every attempt of every command. Safe to share between threads, and the file between processes.
class Archive {
 public:
  explicit Archive(std::string path);

  /// The attempt's number. Once it is returned, the attempt is on disk.
  int64_t add(const Attempt& attempt);
  std::optional<Attempt> find(int64_t id);

 private:
  int64_t source_id(const std::string& text);

  std::mutex mutex_;
  Database database_;
};

}  // namespace kw
