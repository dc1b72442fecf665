#include "store/database.h"

#include <fmt/core.h>
#include <linux/magic.h>
#include <sqlite3.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "base/staged_file.h"
#include "base/wall_clock.h"
#include "store/locking_vfs.h"

namespace kw {

namespace {

constexpr int kPatienceS = 60;
constexpr int64_t kApplicationId = 0x4B575254;  // "KWRT"

Database::Value column(sqlite3_stmt* statement, int position) {
  switch (sqlite3_column_type(statement, position)) {
    case SQLITE_NULL:
      return {};
    case SQLITE_INTEGER:
      return sqlite3_column_int64(statement, position);
    default:
      const auto* text = reinterpret_cast<const char*>(sqlite3_column_text(statement, position));
      return std::string(text, sqlite3_column_bytes(statement, position));
  }
}

void digest_in_sql(sqlite3_context* context, int /*count*/, sqlite3_value** arguments) {
  const auto* text = reinterpret_cast<const char*>(sqlite3_value_text(*arguments));
  const std::string digits = digest({text, static_cast<size_t>(sqlite3_value_bytes(*arguments))});
  sqlite3_result_text64(context, digits.data(), digits.size(), SQLITE_TRANSIENT, SQLITE_UTF8);
}

}  // namespace

Disk disk_of(const std::string& path) {
  constexpr uint32_t kZfs = 0x2FC12FC1;
  constexpr uint32_t kBcachefs = 0xCA451A4E;
  constexpr std::array<uint32_t, 8> kLocal{
      EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC, kZfs,
      kBcachefs};
  std::filesystem::path place = resolved_path(path);
  struct statfs system {};
  while (statfs(place.c_str(), &system) != 0 && place.has_relative_path()) place = place.parent_path();
  return std::count(kLocal.begin(), kLocal.end(), static_cast<uint32_t>(system.f_type)) > 0 ? Disk::local
                                                                                            : Disk::remote;
}

bool is_database(const std::string& path) {
  constexpr std::string_view kMagic = "SQLite format 3";
  std::string header(kMagic.size(), '\0');
  std::ifstream(path, std::ios::binary).read(header.data(), std::ssize(header));
  return header == kMagic;
}

Database::Database(std::string path, std::span<const std::string_view> migrations, Disk disk)
    : path_(std::move(path)), connection_(nullptr, sqlite3_close) {
  make_parent_folder(path_);
  sqlite3* connection = nullptr;
  const int status = sqlite3_open_v2(path_.c_str(), &connection, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE,
                                     locking_vfs(disk == Disk::local));
  connection_.reset(connection);
  check(status);
  sqlite3_busy_timeout(connection, kPatienceS * 1000);
  if (disk == Disk::remote) leave_write_ahead_log(migrations.size());
  const size_t found = version(migrations.size());
  const bool current = found == migrations.size();
  if (disk == Disk::local && found == 0) set_journal_mode("WAL");
  // With a rollback journal, only EXTRA makes a commit survive a power cut.
  script("PRAGMA synchronous = EXTRA; PRAGMA foreign_keys = ON");
  if (current) return;
  check(sqlite3_create_function(connection, "digest", 1, SQLITE_UTF8, nullptr, digest_in_sql, nullptr, nullptr));
  transaction([&] {
    // Asked again: another process may have got here first.
    for (const std::string_view migration : migrations.subspan(version(migrations.size()))) {
      script(std::string(migration));
    }
    script(fmt::format("PRAGMA application_id = {}; PRAGMA user_version = {}", kApplicationId, migrations.size()));
  });
}

size_t Database::version(size_t latest) {
  const Row row = run("SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema) "
                      "FROM pragma_application_id, pragma_user_version")
                      .at(0);
  const auto number = [&](size_t position) { return std::get<int64_t>(row.at(position)); };
  if (number(0) != kApplicationId && number(2) > 0) throw UserError(path_ + " is another program's database");
  const auto found = static_cast<size_t>(number(1));
  if (found > latest) {
    throw UserError(fmt::format("{} has schema version {}, and this Kernelwright knows only up to {}: upgrade it",
                                path_, found, latest));
  }
  return found;
}

void Database::set_journal_mode(const char* mode) {
  // SQLite does not wait here, as it does elsewhere, when two processes change the mode of a file at once.
  const std::string sql = fmt::format("PRAGMA journal_mode = {}", mode);
  const WallClock clock;
  int status = SQLITE_OK;
  while ((status = sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr)) == SQLITE_BUSY &&
         clock.seconds() < kPatienceS) {
    sqlite3_sleep(5);
  }
  check(status);
}

/// Without shared memory, a log can be read only by a connection that has the file to itself.
void Database::leave_write_ahead_log(size_t latest) {
  const WallClock clock;
  const auto read = [&] { return sqlite3_exec(connection_.get(), "PRAGMA user_version", nullptr, nullptr, nullptr); };
  if (read() != SQLITE_CANTOPEN) return;
  // Two that waited for the file in this mode would each keep the other out, so each try gives its locks back.
  sqlite3_busy_timeout(connection_.get(), 0);
  for (;;) {
    script("PRAGMA locking_mode = EXCLUSIVE");
    if (read() != SQLITE_BUSY || clock.seconds() > kPatienceS) break;
    script("PRAGMA locking_mode = NORMAL");
    read();
    sqlite3_sleep(5 + static_cast<int>(syscall(SYS_gettid) % 16));
  }
  version(latest);
  set_journal_mode("DELETE");
  script("PRAGMA locking_mode = NORMAL");
  sqlite3_busy_timeout(connection_.get(), kPatienceS * 1000);
}

void Database::check(int status) const {
  if (status == SQLITE_OK || status == SQLITE_DONE) return;
  throw UserError(fmt::format("{}: {}", path_, sqlite3_errmsg(connection_.get())));
}

void Database::script(const std::string& sql) {
  check(sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

std::vector<Database::Row> Database::run(std::string_view sql, const Row& parameters) {
  sqlite3_stmt* statement = nullptr;
  check(sqlite3_prepare_v2(connection_.get(), sql.data(), static_cast<int>(sql.size()), &statement, nullptr));
  const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> owner(statement, sqlite3_finalize);
  int position = 0;
  for (const Value& parameter : parameters) {
    ++position;
    if (const auto* number = std::get_if<int64_t>(&parameter)) check(sqlite3_bind_int64(statement, position, *number));
    if (const auto* text = std::get_if<std::string>(&parameter)) {
      check(sqlite3_bind_text64(statement, position, text->data(), text->size(), SQLITE_STATIC, SQLITE_UTF8));
    }
  }
  std::vector<Row> rows;
  int status = SQLITE_OK;
  while ((status = sqlite3_step(statement)) == SQLITE_ROW) {
    Row& row = rows.emplace_back();
    for (int i = 0; i < sqlite3_column_count(statement); ++i) row.push_back(column(statement, i));
  }
  check(status);
  return rows;
}

void Database::transaction(const std::function<void()>& work) {
  script("BEGIN IMMEDIATE");
  try {
    work();
    script("COMMIT");
  } catch (...) {
    sqlite3_exec(connection_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

}  // namespace kw
