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
constexpr std::array<std::string_view, 2> kMigrations{R"sql(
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
)sql",
                                                      "ALTER TABLE jobs ADD COLUMN starts INTEGER NOT NULL DEFAULT 0"};

constexpr std::string_view kNext = "FROM jobs WHERE state = 0 ORDER BY priority DESC, serial LIMIT 1";

constexpr std::string_view kEnding = "completed_at = strftime('%Y-%m-%dT%H:%M:%fZ'), request = ''";

std::shared_ptr<void> own(const std::string& path) {
  if (path.empty()) return nullptr;
  make_parent_folder(path);
  const int lock = open((path + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock < 0) throw UserError(fmt::format("cannot write {}.lock", path));
  std::shared_ptr<void> ownership(nullptr, [lock](void* /*nothing*/) { close(lock); });
  if (flock(lock, LOCK_EX | LOCK_NB) != 0) throw UserError(fmt::format("another server is using the queue {}", path));
  return ownership;
}

}  // namespace

JobQueue::JobQueue(const std::string& path, int64_t capacity)
    : ownership_(own(path)), database_(path.empty() ? ":memory:" : path, kMigrations), capacity_(capacity) {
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

std::stop_source JobQueue::stop_of(const std::optional<Job>& job) {
  return job && running_.contains(job->serial) ? running_.at(job->serial) : std::stop_source(std::nostopstate);
}

JobQueue::Admission JobQueue::submit(const std::string& id, int priority, const std::string& request, bool replace) {
  std::unique_lock lock(mutex_);
  const std::optional<Job> known = read(id);
  if (known && !replace) return Admission::known;
  const bool takes_its_place = known && known->state == JobState::pending;
  if (!takes_its_place && pending_ >= capacity_) return Admission::full;
  database_.run("REPLACE INTO jobs (id, priority, request) VALUES (?, ?, ?)", {id, int64_t{priority}, request});
  if (!takes_its_place) ++pending_;
  arrived_.notify_one();
  const std::stop_source stop = stop_of(known);
  lock.unlock();
  stop.request_stop();
  return Admission::accepted;
}

bool JobQueue::may_start_next() {
  if (pending_ == 0 || runs_a_suspect_) return false;
  return processing_ == 0 ||
         number_in(database_.run(fmt::format("SELECT starts {}", kNext)).at(0), 0) < kSuspectInterruptions;
}

std::optional<Job> JobQueue::take() {
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, [&] { return closed_ || may_start_next(); });
  if (closed_) return std::nullopt;
  const std::string sql = fmt::format(
      "UPDATE jobs SET state = 1, starts = starts + 1 WHERE serial = (SELECT serial {}) RETURNING serial, id, request, "
      "CAST(86400000 * (julianday() - julianday(submitted_at)) AS INTEGER), starts - 1",
      kNext);
  const Database::Row row = database_.run(sql).at(0);
  ++processing_;
  --pending_;
  runs_a_suspect_ = number_in(row, 4) >= kSuspectInterruptions;
  return Job{.serial = number_in(row, 0),
             .id = text_in(row, 1),
             .state = JobState::processing,
             .request = text_in(row, 2),
             .waited_ms = number_in(row, 3),
             .interruptions = number_in(row, 4),
             .stop = running_[number_in(row, 0)].get_token()};
}

void JobQueue::finish(const Job& job, const std::string& result) {
  const std::scoped_lock lock(mutex_);
  database_.run(fmt::format("UPDATE jobs SET state = 2, result = ?, {} WHERE serial = ? AND state = 1", kEnding),
                {result, job.serial});
  running_.erase(job.serial);
  runs_a_suspect_ = false;
  if (--processing_ == 0) arrived_.notify_all();
  ended_.notify_all();
}

bool JobQueue::cancel(const std::string& id) {
  std::unique_lock lock(mutex_);
  const std::optional<Job> job = read(id);
  if (!job || job->state >= JobState::done) return false;
  database_.run(fmt::format("UPDATE jobs SET state = 3, {} WHERE id = ?", kEnding), {id});
  if (job->state == JobState::pending) --pending_;
  arrived_.notify_all();
  ended_.notify_all();
  const std::stop_source stop = stop_of(job);
  lock.unlock();
  stop.request_stop();
  return true;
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
