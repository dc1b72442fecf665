#include "base/staged_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <tuple>

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

/// The hidden files that this process is writing, in a form that a signal handler may read.
std::array<std::atomic<const char*>, 256> unfinished;

void remove_unfinished_and_end(int signal) {
  for (const std::atomic<const char*>& slot : unfinished) {
    if (const char* path = slot) unlink(path);
  }
  std::signal(signal, SIG_DFL);
  raise(signal);
}

void remove_on_signal(const char* path) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    // A program with a handler of its own goes on, and runs destructors.
    if (sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) {
      std::signal(signal, remove_unfinished_and_end);
    }
  }
  for (std::atomic<const char*>& slot : unfinished) {
    const char* free = nullptr;
    if (slot.compare_exchange_strong(free, path)) return;
  }
}

void keep_on_signal(const char* path) {
  for (std::atomic<const char*>& slot : unfinished) {
    if (slot == path) slot = nullptr;
  }
}

bool is_at(const OpenFile& file, const std::string& path) {
  struct stat held {};
  struct stat named {};
  return fstat(file.descriptor(), &held) == 0 && lstat(path.c_str(), &named) == 0 && held.st_dev == named.st_dev &&
         held.st_ino == named.st_ino;
}

}  // namespace

std::string resolved_path(const std::string& path) {
  constexpr int kMostLinks = 40;
  std::error_code error;
  fs::path place = fs::absolute(path, error);
  for (int links = 0; links < kMostLinks && fs::is_symlink(place, error); ++links) {
    place = place.parent_path() / fs::read_symlink(place, error);
  }
  const fs::path canonical = fs::weakly_canonical(place, error);
  return error ? place : canonical;
}

StagedFile::StagedFile(const std::string& path, Naming naming)
    : purpose_("write " + path), target_(resolved_path(path)) {
  const fs::path folder = fs::path(target_).parent_path();
  hidden_ = folder / fmt::format(".{}.partial", digest(fs::path(target_).filename().string()));
  make_parent_folder(target_);
  const bool is_new = access(target_.c_str(), F_OK) != 0 && errno == ENOENT;
  // A rename would get past a file that its owner has made read-only.
  if (!is_new && access(target_.c_str(), W_OK) != 0) OpenFile(-1, purpose_).fail();
  const mode_t mode = is_new ? 0666 : 0600;
  const int unnamed = naming == Naming::at_commit ? open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode) : -1;
  if (unnamed >= 0) {
    file_ = std::make_unique<OpenFile>(unnamed, purpose_);
    file_->lock(/*waits=*/true);
    return;
  }
  while (!file_ || !is_named()) {
    const int named = open(hidden_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
    if (named < 0 && errno == EEXIST) {
      remove_abandoned();
      continue;
    }
    file_ = std::make_unique<OpenFile>(named, purpose_);
    file_->lock(/*waits=*/true);
  }
  remove_on_signal(hidden_.c_str());
}

StagedFile::~StagedFile() {
  keep_on_signal(hidden_.c_str());
  if (is_named()) unlink(hidden_.c_str());
}

std::string StagedFile::handle() const { return fmt::format("/proc/self/fd/{}", file_->descriptor()); }

bool StagedFile::is_named() const { return is_at(*file_, hidden_); }

/// A writer locks its file for as long as it lives, so this waits for one that is at work.
void StagedFile::remove_abandoned() const {
  const int descriptor = open(hidden_.c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0 && errno == ENOENT) return;
  const OpenFile other(descriptor, purpose_);
  other.lock(/*waits=*/true);
  if (is_at(other, hidden_) && unlink(hidden_.c_str()) != 0) other.fail();
}

/// As far as this user and the file system allow.
void StagedFile::inherit_permissions() const {
  struct stat old {};
  if (stat(target_.c_str(), &old) != 0) return;
  const int descriptor = file_->descriptor();
  if (fchown(descriptor, old.st_uid, old.st_gid) != 0) std::ignore = fchown(descriptor, -1, old.st_gid);
  fchmod(descriptor, old.st_mode & ALLPERMS);
  constexpr const char* kAccessList = "system.posix_acl_access";
  std::array<char, 4096> list{};
  const ssize_t size = getxattr(target_.c_str(), kAccessList, list.data(), list.size());
  if (size > 0) fsetxattr(descriptor, kAccessList, list.data(), size, 0);
}

void StagedFile::commit() {
  inherit_permissions();
  if (fsync(file_->descriptor()) != 0) file_->fail();
  const auto link_as = [&](const std::string& name) {
    if (linkat(AT_FDCWD, handle().c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0) return true;
    if (errno != EEXIST) file_->fail();
    return false;
  };
  if (!is_named()) {
    if (link_as(target_)) return;
    // A link cannot replace a file, so it has the hidden name for a moment.
    while (!link_as(hidden_)) remove_abandoned();
  }
  if (rename(hidden_.c_str(), target_.c_str()) != 0) file_->fail();
  keep_on_signal(hidden_.c_str());
}

}  // namespace kw
