#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "store/database.h"
#include "store/origin.h"

namespace kw {

/// A kernel, or a module that became a task.
struct Excerpt {
  std::string name;
  std::string language;  ///< "triton", "pallas", "cuda" or "task"
  int64_t line = 0;
  std::string text;
};

struct CorpusFile {
  std::string path;  ///< starting with its tree's folder
  std::string content;
  std::vector<Excerpt> excerpts;
};

struct CorpusHit {
  Excerpt excerpt;
  std::string path;
  Origin origin;
};

/// Source files, and a full-text index of the kernels in them. Safe to share between threads.
class Corpus {
 public:
  using AddFile = std::function<void(const Origin& origin, const CorpusFile& file)>;

  explicit Corpus(const std::string& path);

  /// Replaces, in one transaction, all that came from `source` with what `fill` adds.
  void replace(const std::string& source, bool is_dataset, const std::function<void(const AddFile&)>& fill);

  /// The best matches first. `words` are only words, never query syntax. An empty `language` is any.
  std::vector<CorpusHit> search(const std::string& words, const std::string& language, int64_t most);

  /// The files of source trees, not of datasets, without their excerpts. With a `language`, those with such an excerpt.
  void for_each_file(const std::string& language, const AddFile& take);

 private:
  std::mutex mutex_;
  Database database_;
};

/// In the state folder.
std::string corpus_path();

}  // namespace kw
