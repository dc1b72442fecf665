#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace kw {

/// A descriptor whose failures are UserErrors: "cannot `purpose`: cause".
class OpenFile {
 public:
  OpenFile(const std::string& path, int flags, std::string purpose);
  /// Takes over what `open` returned.
  OpenFile(int descriptor, std::string purpose);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  int descriptor() const { return descriptor_; }

  /// From the position that has been reached.
  std::string read_rest() const;
  void write_all(std::string_view bytes) const;

  /// Locks one byte, which need not exist, against every other OpenFile until `unlock` or the file's closing. False if
  /// another holds it and `waits` is not set. On a file system without locks nobody holds any.
  bool lock(bool waits, int64_t byte = 0) const;
  void unlock(int64_t byte = 0) const;

  /// With errno as the cause.
  [[noreturn]] void fail() const;

 private:
  std::string purpose_;
  int descriptor_;
};

}  // namespace kw
