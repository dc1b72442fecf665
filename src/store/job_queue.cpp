#include "store/job_queue.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/files.h"

namespace kw {

namespace {

/// `state` is a JobState. The small columns come first, so that reading them skips the long texts.
constexpr std::array<std::string_view, 1> kMigrations{R"sql(
CREATE TABLE jobs (
  serial INTEGER PRIMARY KEY AUTOINCREMENT,
  id TEXT NOT NULL UNIQUE,
  priority INTEGER NOT NULL,
  state INTEGER NOT NULL DEFAULT 0,
  submitted_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
  completed_at TEXT NOT NULL DEFAULT '',
  result TEXT NOT NULL DEFAULT '',
  request TEXT NOT NULL
);
CREATE INDEX jobs_in_turn ON jobs (state, priority DESC, serial);
)sql"};

constexpr std::string_view kEnding = "completed_at = strftime('%Y-%m-%dT%H:%M:%fZ'), request = ''";

std::shared_ptr<void> own(const std::string& path) {
  make_parent_folder(path);
  const int lock = open((path + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock < 0) throw UserError(fmt::format("cannot write {}.lock", path));
  std::shared_ptr<void> ownership(nullptr, [lock](void* /*nothing*/) { close(lock); });
  if (flock(lock, LOCK_EX | LOCK_NB) != 0) throw UserError(fmt::format("another server is using the queue {}", path));
  return ownership;
}

}  // namespace

JobQueue::JobQueue(const std::string& path, int64_t capacity)
    : ownership_(own(path)), database_(path, kMigrations), capacity_(capacity) {
  database_.run("UPDATE jobs SET state = 0 WHERE state = 1");
  pending_ = std::get<int64_t>(database_.run("SELECT count(*) FROM jobs WHERE state = 0").at(0).at(0));
}

std::optional<Job> JobQueue::read(const std::string& id) {
  const auto rows =
      database_.run("SELECT serial, state, result, submitted_at, completed_at FROM jobs WHERE id = ?", {id});
  if (rows.empty()) return std::nullopt;
  const auto number = [&](size_t position) { return std::get<int64_t>(rows[0].at(position)); };
  const auto text = [&](size_t position) { return std::get<std::string>(rows[0].at(position)); };
  return Job{number(0), id, static_cast<JobState>(number(1)), "", text(2), text(3), text(4)};
}

JobQueue::Admission JobQueue::submit(const std::string& id, int priority, const std::string& request, bool replace) {
  const std::scoped_lock lock(mutex_);
  const std::optional<Job> known = read(id);
  if (known && !replace) return Admission::known;
  const bool takes_its_place = known && known->state == JobState::pending;
  if (!takes_its_place && pending_ >= capacity_) return Admission::full;
  database_.run("REPLACE INTO jobs (id, priority, request) VALUES (?, ?, ?)", {id, int64_t{priority}, request});
  if (!takes_its_place) ++pending_;
  arrived_.notify_one();
  return Admission::accepted;
}

std::optional<Job> JobQueue::take() {
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, [&] { return closed_ || pending_ > 0; });
  if (closed_) return std::nullopt;
  const Database::Row row = database_
                                .run(
                                    "UPDATE jobs SET state = 1 WHERE serial = (SELECT serial FROM jobs WHERE state = 0 "
                                    "ORDER BY priority DESC, serial LIMIT 1) RETURNING serial, id, request")
                                .at(0);
  ++processing_;
  --pending_;
  return Job{std::get<int64_t>(row[0]), std::get<std::string>(row[1]), JobState::processing,
             std::get<std::string>(row[2])};
}

void JobQueue::finish(const Job& job, const std::string& result) {
  const std::scoped_lock lock(mutex_);
  database_.run(fmt::format("UPDATE jobs SET state = 2, result = ?, {} WHERE serial = ? AND state = 1", kEnding),
                {result, job.serial});
  --processing_;
  ended_.notify_all();
}

void JobQueue::cancel(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  const std::string sql = fmt::format("UPDATE jobs SET state = 3, {} WHERE id = ? AND state = 0 RETURNING 1", kEnding);
  if (database_.run(sql, {id}).empty()) return;
  --pending_;
  ended_.notify_all();
}

std::optional<Job> JobQueue::find(const std::string& id, double patience_s) {
  std::unique_lock lock(mutex_);
  std::optional<Job> job;
  ended_.wait_for(lock, std::chrono::duration<double>(patience_s), [&] {
    job = read(id);
    return !job || job->state >= JobState::done || (closed_ && job->state == JobState::pending);
  });
  return job;
}

void JobQueue::forget_older_than(int days) {
  const std::scoped_lock lock(mutex_);
  database_.run("DELETE FROM jobs WHERE state >= 2 AND completed_at <= strftime('%Y-%m-%dT%H:%M:%fZ', 'now', ?)",
                {fmt::format("-{} days", days)});
}

void JobQueue::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  arrived_.notify_all();
  ended_.notify_all();
}

}  // namespace kw
