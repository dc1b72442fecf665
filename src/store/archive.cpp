#include "store/archive.h"

#include <array>

#include "base/digest.h"

namespace kw {

namespace {

/// Only ever appended to: a file's schema version is the number of these that it has had.
constexpr std::array<std::string_view, 1> kMigrations{R"sql(
CREATE TABLE sources (id INTEGER PRIMARY KEY, digest TEXT NOT NULL, text TEXT NOT NULL);
CREATE INDEX sources_by_digest ON sources (digest);

CREATE TABLE attempts (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  created TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
  task_name TEXT NOT NULL,
  task INTEGER NOT NULL REFERENCES sources,
  task_settings TEXT NOT NULL,
  candidate INTEGER NOT NULL REFERENCES sources,
  verdict TEXT NOT NULL,
  status TEXT AS (json_extract(verdict, '$.status')) STORED,
  speedup REAL AS (json_extract(verdict, '$.speedup')) STORED,
  author TEXT NOT NULL,
  parent INTEGER REFERENCES attempts,
  environment TEXT NOT NULL
);
CREATE INDEX attempts_by_task ON attempts (task, status);
)sql"};

}  // namespace

Archive::Archive(std::string path) : database_(std::move(path), kMigrations) {}

/// Thousands of attempts share a task, so each text is stored once.
int64_t Archive::source_id(const std::string& text) {
  const Database::Row source{digest(text), text};
  auto rows = database_.run("SELECT id FROM sources WHERE digest = ? AND text = ?", source);
  if (rows.empty()) rows = database_.run("INSERT INTO sources (digest, text) VALUES (?, ?) RETURNING id", source);
  return std::get<int64_t>(rows.at(0).at(0));
}

int64_t Archive::add(const Attempt& attempt) {
  const std::scoped_lock lock(mutex_);
  std::vector<Database::Row> rows;
  database_.transaction([&] {
    rows = database_.run(
        "INSERT INTO attempts (task_name, task, task_settings, candidate, verdict, author, parent, environment) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?) RETURNING id",
        {attempt.task_name, source_id(attempt.task_source), attempt.task_settings, source_id(attempt.candidate),
         attempt.verdict, attempt.author, attempt.parent ? Database::Value(*attempt.parent) : Database::Value(),
         attempt.environment});
  });
  return std::get<int64_t>(rows.at(0).at(0));
}

std::optional<Attempt> Archive::find(int64_t id) {
  const std::scoped_lock lock(mutex_);
  const auto rows = database_.run(
      "SELECT task_name, t.text, task_settings, c.text, verdict, author, parent, environment FROM attempts "
      "JOIN sources t ON t.id = task JOIN sources c ON c.id = candidate WHERE attempts.id = ?",
      {id});
  if (rows.empty()) return std::nullopt;
  const auto text = [&](size_t position) { return std::get<std::string>(rows[0].at(position)); };
  Attempt attempt{text(0), text(1), text(2), text(3), text(4), text(5), std::nullopt, text(7)};
  if (const auto* parent = std::get_if<int64_t>(&rows[0].at(6))) attempt.parent = *parent;
  return attempt;
}

}  // namespace kw
