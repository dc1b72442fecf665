#include "store/archive.h"

#include <array>

#include "base/digest.h"

namespace kw {

namespace {

/// Only ever appended to: a file's schema version is the number of these that it has had.
constexpr std::array<std::string_view, 4> kMigrations{R"sql(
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
)sql",
                                                      R"sql(
CREATE TABLE imports (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  path TEXT NOT NULL UNIQUE,
  digest TEXT NOT NULL UNIQUE,
  format TEXT NOT NULL,
  types TEXT NOT NULL,
  rows INTEGER NOT NULL
);
CREATE TABLE tasks (
  id INTEGER PRIMARY KEY,
  name TEXT NOT NULL,
  source INTEGER NOT NULL REFERENCES sources,
  entry_point TEXT NOT NULL,
  origin TEXT NOT NULL,
  UNIQUE (source, entry_point)
);
CREATE TABLE faults (
  attempt INTEGER PRIMARY KEY REFERENCES attempts,
  kind TEXT NOT NULL,
  symptom TEXT NOT NULL,
  account TEXT NOT NULL,
  chip TEXT NOT NULL,
  block INTEGER NOT NULL
);
CREATE TABLE graphs (key TEXT PRIMARY KEY, facts TEXT NOT NULL);
CREATE TABLE checks (key TEXT PRIMARY KEY, finding TEXT NOT NULL, reason TEXT NOT NULL, verdict TEXT NOT NULL);
)sql",
                                                      R"sql(
ALTER TABLE attempts ADD COLUMN task_id TEXT;
ALTER TABLE attempts ADD COLUMN run TEXT;
ALTER TABLE attempts ADD COLUMN step INTEGER;
ALTER TABLE attempts ADD COLUMN sample_group TEXT;
ALTER TABLE attempts ADD COLUMN prompt INTEGER REFERENCES sources;
ALTER TABLE attempts ADD COLUMN reply INTEGER REFERENCES sources;
ALTER TABLE attempts ADD COLUMN reasoning INTEGER REFERENCES sources;
ALTER TABLE attempts ADD COLUMN feedback INTEGER REFERENCES sources;
ALTER TABLE attempts ADD COLUMN judge_edition INTEGER NOT NULL DEFAULT 1;

CREATE TABLE imports_by_path (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  path TEXT NOT NULL UNIQUE,
  digest TEXT NOT NULL,
  format TEXT NOT NULL,
  types TEXT NOT NULL,
  rows INTEGER NOT NULL
);
INSERT INTO imports_by_path SELECT * FROM imports;
DROP TABLE imports;
PRAGMA legacy_alter_table = ON;  -- or a user's view of imports would stop the renaming
ALTER TABLE imports_by_path RENAME TO imports;
PRAGMA legacy_alter_table = OFF;
)sql",
                                                      "UPDATE sources SET digest = digest(text)"};

Database::Value or_null(const std::string& text) { return text.empty() ? Database::Value() : text; }
Database::Value or_null(std::optional<int64_t> number) { return number ? Database::Value(*number) : Database::Value(); }

}  // namespace

Archive::Archive(const std::string& path) : database_(path, kMigrations) {}

/// Thousands of attempts share a task, so each text is stored once.
int64_t Archive::source_id(const std::string& text) {
  const Database::Row source{digest(text), text};
  auto rows = database_.run("SELECT id FROM sources WHERE digest = ? AND text = ?", source);
  if (rows.empty()) rows = database_.run("INSERT INTO sources (digest, text) VALUES (?, ?) RETURNING id", source);
  return std::get<int64_t>(rows.at(0).at(0));
}

Database::Value Archive::optional_source_id(const std::string& text) {
  return text.empty() ? Database::Value() : source_id(text);
}

int64_t Archive::add(const Attempt& attempt) {
  const std::scoped_lock lock(mutex_);
  const Rollout& rollout = attempt.rollout;
  std::vector<Database::Row> rows;
  database_.transaction([&] {
    rows = database_.run(
        "INSERT INTO attempts (task_name, task, task_settings, candidate, verdict, author, parent, environment, "
        "task_id, run, step, sample_group, prompt, reply, reasoning, feedback, judge_edition) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING id",
        {attempt.task_name, source_id(attempt.task_source), attempt.task_settings, source_id(attempt.candidate),
         attempt.verdict, attempt.author, or_null(attempt.parent), attempt.environment, or_null(rollout.task_id),
         or_null(rollout.run), or_null(rollout.step), or_null(rollout.group), optional_source_id(rollout.prompt),
         optional_source_id(rollout.reply), optional_source_id(rollout.reasoning), optional_source_id(attempt.feedback),
         attempt.judge_edition});
  });
  return std::get<int64_t>(rows.at(0).at(0));
}

std::optional<Attempt> Archive::find(int64_t id) {
  const auto rows =
      run("SELECT task_name, t.text, task_settings, c.text, verdict, author, parent, environment, task_id, run, step, "
          "sample_group, p.text, r.text, n.text, f.text, judge_edition FROM attempts "
          "JOIN sources t ON t.id = task JOIN sources c ON c.id = candidate LEFT JOIN sources p ON p.id = prompt "
          "LEFT JOIN sources r ON r.id = reply LEFT JOIN sources n ON n.id = reasoning "
          "LEFT JOIN sources f ON f.id = feedback WHERE attempts.id = ?",
          {id});
  if (rows.empty()) return std::nullopt;
  const auto text = [&](size_t position) {
    const auto* found = std::get_if<std::string>(&rows[0].at(position));
    return found != nullptr ? *found : "";
  };
  const auto number = [&](size_t position) {
    const auto* found = std::get_if<int64_t>(&rows[0].at(position));
    return found != nullptr ? std::optional(*found) : std::nullopt;
  };
  const Rollout rollout{text(8), text(9), number(10), text(11), text(12), text(13), text(14)};
  return Attempt{text(0),
                 text(1),
                 text(2),
                 text(3),
                 text(4),
                 text(5),
                 number(6),
                 text(7),
                 rollout,
                 text(15),
                 number_in(rows[0], 16)};
}

void Archive::set_feedback(int64_t id, const std::string& feedback) {
  const std::scoped_lock lock(mutex_);
  database_.transaction([&] {
    database_.run("UPDATE attempts SET feedback = ? WHERE id = ?", {optional_source_id(feedback), id});
  });
}

std::vector<Database::Row> Archive::run(std::string_view sql, const Database::Row& parameters) {
  const std::scoped_lock lock(mutex_);
  return database_.run(sql, parameters);
}

std::vector<int64_t> Archive::attempt_numbers() {
  std::vector<int64_t> numbers;
  for (const Database::Row& row : run("SELECT id FROM attempts ORDER BY id")) numbers.push_back(number_in(row, 0));
  return numbers;
}

void Archive::add_import(const ImportedFile& file) {
  run("REPLACE INTO imports (path, digest, format, types, rows) VALUES (?, ?, ?, ?, ?)",
      {file.path, file.digest, file.format, file.types, file.rows});
}

std::vector<ImportedFile> Archive::imports() {
  std::vector<ImportedFile> files;
  for (const Database::Row& row : run("SELECT path, digest, format, types, rows FROM imports ORDER BY id")) {
    files.push_back({text_in(row, 0), text_in(row, 1), text_in(row, 2), text_in(row, 3), number_in(row, 4)});
  }
  return files;
}

void Archive::add_task(const KnownTask& task) {
  const std::scoped_lock lock(mutex_);
  database_.transaction([&] {
    database_.run("INSERT OR IGNORE INTO tasks (name, source, entry_point, origin) VALUES (?, ?, ?, ?)",
                  {task.name, source_id(task.source), task.entry_point, origin_text(task.origin)});
  });
}

std::vector<KnownTask> Archive::tasks() {
  std::vector<KnownTask> tasks;
  for (const Database::Row& row :
       run("SELECT name, text, entry_point, origin FROM tasks JOIN sources ON sources.id = source ORDER BY tasks.id")) {
    tasks.push_back({text_in(row, 0), text_in(row, 1), text_in(row, 2), origin_from(text_in(row, 3))});
  }
  return tasks;
}

void Archive::add_fault(const InjectedFault& fault) {
  run("INSERT INTO faults VALUES (?, ?, ?, ?, ?, ?)",
      {fault.attempt, fault.kind, fault.symptom, fault.account, fault.chip, fault.block});
}

std::vector<InjectedFault> Archive::faults() {
  std::vector<InjectedFault> faults;
  for (const Database::Row& row : run("SELECT attempt, kind, symptom, account, chip, block FROM faults")) {
    faults.push_back(
        {number_in(row, 0), text_in(row, 1), text_in(row, 2), text_in(row, 3), text_in(row, 4), number_in(row, 5)});
  }
  return faults;
}

std::optional<std::string> Archive::facts(const std::string& key) {
  const auto rows = run("SELECT facts FROM graphs WHERE key = ?", {key});
  return rows.empty() ? std::nullopt : std::optional(text_in(rows[0], 0));
}

void Archive::set_facts(const std::string& key, const std::string& facts) {
  run("REPLACE INTO graphs VALUES (?, ?)", {key, facts});
}

std::optional<RowCheck> Archive::check(const std::string& key) {
  const auto rows = run("SELECT finding, reason, verdict FROM checks WHERE key = ?", {key});
  if (rows.empty()) return std::nullopt;
  return RowCheck{text_in(rows[0], 0), text_in(rows[0], 1), text_in(rows[0], 2)};
}

void Archive::set_check(const std::string& key, const RowCheck& check) {
  run("REPLACE INTO checks VALUES (?, ?, ?, ?)", {key, check.finding, check.reason, check.verdict});
}

}  // namespace kw
