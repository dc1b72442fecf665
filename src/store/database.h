#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

struct sqlite3;

namespace kw {

/// A write-ahead log lets readers and a writer work at once, but needs memory that they all share.
enum class Disk { local, remote };

/// Of the folder that `path` is in. Any file system that is not known to be local is remote.
Disk disk_of(const std::string& path);

/// By its first bytes.
bool is_database(const std::string& path);

/// An SQLite file that several processes may write at once. A transaction that has returned survives a kill or a power
/// cut. Use it from one thread at a time. Failures are UserErrors that name the file.
class Database {
 public:
  using Value = std::variant<std::monostate, int64_t, std::string>;
  using Row = std::vector<Value>;

  /// Makes the file if need be, and runs those of `migrations` that it has not had: its schema version is their count.
  /// They may call `digest(text)`. A file of a later version, or of another program, is refused untouched.
  Database(const std::string& path, std::span<const std::string_view> migrations)
      : Database(path, migrations, disk_of(path)) {}
  /// A file that has once been opened as remote keeps a rollback journal, wherever it is opened later.
  Database(std::string path, std::span<const std::string_view> migrations, Disk disk);

  /// Runs one statement, with `parameters` for its question marks.
  std::vector<Row> run(std::string_view sql, const Row& parameters = {});

  /// Keeps all that `work` does, or if it throws, none of it.
  void transaction(const std::function<void()>& work);

 private:
  void check(int status) const;
  void script(const std::string& sql);
  size_t version(size_t latest);
  void set_journal_mode(const char* mode);
  void leave_write_ahead_log(size_t latest);

  std::string path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> connection_;
};

inline const std::string& text_in(const Database::Row& row, size_t position) {
  return std::get<std::string>(row.at(position));
}
inline int64_t number_in(const Database::Row& row, size_t position) { return std::get<int64_t>(row.at(position)); }

}  // namespace kw
