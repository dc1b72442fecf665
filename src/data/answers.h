#pragma once

#include <cstdint>
#include <map>
#include <set>

#include "data/hearing.h"
#include "data/record.h"
#include "data/tasks/task_facts.h"

namespace kw {

/// Whether a pass may be offered as a good answer: it passes `strict`, with kernels that do the work.
enum class Standing { good, bad, in_doubt, cannot_tell };

/// By what the archive holds. It is in doubt if other rules passed it, or a judge that knew less.
Standing standing_of(const Record& record);

/// Settles doubts by judging again under `strict`, and keeps what it finds in the archive.
class AnswerBook {
 public:
  /// `jobs` is asked only if there is something to judge.
  AnswerBook(const DataContext& context, Hear hear, std::function<int()> jobs)
      : context_(context), hear_(std::move(hear)), jobs_(std::move(jobs)) {}

  void settle(const std::set<int64_t>& attempts);
  /// In doubt until it has been settled.
  Standing of(int64_t attempt) const;

 private:
  const DataContext& context_;
  Hear hear_;
  std::function<int()> jobs_;
  std::map<int64_t, Standing> standings_;
};

}  // namespace kw
