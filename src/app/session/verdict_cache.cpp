#include "app/session/verdict_cache.h"

#include <memory>

#include "judge/reply/reply.h"
#include "store/json_lines.h"

namespace kw {

namespace {

/// The whole text rather than a digest, so that no reply can be made to collide with one that passed.
std::string key_of(const Request& request) {
  const std::string code = code_in_reply(request.candidate.text, candidate_class(request.task)).value_or("");
  return json_line(request_json({.task = request.task,
                                 .candidate = {request.candidate.name, code},
                                 .options = request.options,
                                 .reports_strict = request.reports_strict}));
}

bool is_lasting(const Outcome& outcome) {
  return !outcome.is_blameless() && !outcome.is(Status::timeout) && !outcome.is(Status::crash);
}

}  // namespace

bool VerdictCache::has(const Request& request) {
  const std::string key = key_of(request);
  const std::scoped_lock lock(mutex_);
  return entries_.contains(key);
}

Outcome VerdictCache::outcome_for(const Request& request, const std::function<Outcome()>& judge) {
  const std::string key = key_of(request);
  const std::stop_token& stop = request.options.judge.stop;
  std::unique_lock lock(mutex_);
  const bool has_waited = judging_.contains(key);
  judged_.wait(lock, stop, [&] { return !judging_.contains(key); });
  if (const auto known = entries_.find(key); known != entries_.end()) {
    Outcome outcome = outcome_from(known->second);
    outcome.source = request.candidate.text;
    outcome.report["cached"] = true;
    return outcome;
  }
  // If the first left nothing, as after a time-out, the others do not go on to take turns.
  if (!has_waited) judging_.insert(key);
  lock.unlock();
  const std::shared_ptr<void> release(nullptr, [&](void* /*nothing*/) {
    const std::scoped_lock relock(mutex_);
    if (!has_waited) judging_.erase(key);
    judged_.notify_all();
  });
  Outcome outcome = judge();
  outcome.report["cached"] = false;
  if (is_lasting(outcome) && !stop.stop_requested()) keep(key, outcome);
  return outcome;
}

void VerdictCache::keep(const std::string& key, Outcome outcome) {
  outcome.source.clear();
  const auto size_of = [](Entries::iterator entry) { return entry->first.size() + entry->second.size(); };
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = entries_.try_emplace(key, to_text(outcome));
  if (!is_new) return;
  ages_.push_back(entry);
  for (bytes_ += size_of(entry); bytes_ > most_bytes_; ages_.pop_front()) {
    bytes_ -= size_of(ages_.front());
    entries_.erase(ages_.front());
  }
}

}  // namespace kw
