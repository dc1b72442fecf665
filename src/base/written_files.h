#pragma once

#include <mutex>
#include <set>
#include <string>
#include <string_view>

namespace kw {

/// A folder that a command fills with files whose names it chooses. It lists what it writes in a hidden file there, and
/// replaces nothing else: neither a user's own file, nor one of its files that the user has edited. Thread-safe.
class WrittenFiles {
 public:
  explicit WrittenFiles(std::string folder) : folder_(std::move(folder)) {}

  /// Whether no command has kept its list there yet.
  bool is_unlisted() const;
  /// Lists a file that is there already.
  void adopt(const std::string& name);

  /// Whether `name` is free, or holds what was written here.
  bool may_write(const std::string& name);
  /// Throws a UserError unless it may be written.
  void check(const std::string& name);
  /// Likewise, but a file that has these contents already is left as it is.
  void check(const std::string& name, std::string_view contents);
  void write(const std::string& name, std::string_view contents);

 private:
  std::string list_path() const { return folder_ + "/.kernelwright-files"; }
  std::string path_of(const std::string& name) const { return folder_ + "/" + name; }
  bool holds(const std::string& name, std::string_view contents) const;

  std::string folder_;
  std::mutex mutex_;
  size_t bytes_read_ = 0;
  std::set<std::string> listed_;  ///< a digest of each name with its contents
};

}  // namespace kw
