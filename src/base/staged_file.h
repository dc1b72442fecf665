#pragma once

#include <memory>
#include <string>

#include "base/open_file.h"

namespace kw {

/// A file that is written out of sight, and takes the place of `path` in one step. A link there is followed, and a file
/// there passes on its mode and owner. Failures are UserErrors.
///
/// Until then it has no name, so that a process leaves nothing behind however it ends. Where the file system cannot do
/// that, as on NFS, it has a hidden name. Ctrl-C removes that, and after a kill the next writer of `path` does.
class StagedFile {
 public:
  enum class Naming { at_commit, at_once };

  /// Makes missing folders. `naming` is for tests.
  explicit StagedFile(const std::string& path, Naming naming = Naming::at_commit);
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile();

  const OpenFile& file() const { return *file_; }
  /// By which a library in this process can open it.
  std::string handle() const;

  /// Once it returns, the contents are on disk.
  void commit();

 private:
  bool is_named() const;
  void remove_abandoned() const;
  void inherit_permissions() const;

  std::string purpose_;
  std::string target_;
  std::string hidden_;
  std::unique_ptr<OpenFile> file_;
};

/// The absolute path that `path` leads to, through every link, whether or not a file is there.
std::string resolved_path(const std::string& path);

}  // namespace kw
