#include "store/database.h"

#include <fmt/core.h>
#include <sqlite3.h>

#include "base/error.h"
#include "base/files.h"
#include "base/wall_clock.h"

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

}  // namespace

Database::Database(std::string path, std::span<const std::string_view> migrations)
    : path_(std::move(path)), connection_(nullptr, sqlite3_close) {
  make_parent_folder(path_);
  sqlite3* connection = nullptr;
  const int status = sqlite3_open(path_.c_str(), &connection);
  connection_.reset(connection);
  check(status);
  sqlite3_busy_timeout(connection, kPatienceS * 1000);
  const bool current = version(migrations.size()) == migrations.size();
  use_write_ahead_log();
  script("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON");
  if (current) return;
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

void Database::use_write_ahead_log() {
  // SQLite does not wait here, as it does elsewhere, when two processes change the mode of a new file at once.
  const WallClock clock;
  int status = SQLITE_OK;
  while ((status = sqlite3_exec(connection_.get(), "PRAGMA journal_mode = WAL", nullptr, nullptr, nullptr)) ==
             SQLITE_BUSY &&
         clock.seconds() < kPatienceS) {
    sqlite3_sleep(5);
  }
  check(status);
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
