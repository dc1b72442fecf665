#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "data/formats/format.h"
#include "data/formats/parquet.h"

namespace kw {

/// What was written, and what the card says of it. Each map counts rows.
struct DatasetSummary {
  using Counts = std::map<std::string, int64_t>;

  int64_t rows = 0;
  Counts splits;
  Counts authors;  ///< of the candidates
  Counts judges;   ///< the device and the rules
  Counts sources;  ///< of the tasks or files, with their licences
  Counts imported;
  Counts left_out;  ///< by the reason
  std::vector<std::string> files;
  std::string card;
};

struct DatasetOutput {
  std::string path;
  /// Throws a UserError for a file that must be neither replaced nor removed, such as an input.
  std::function<void(const std::string& file)> guard;
};

/// A dataset being written: a file for each split, and a card. An output that ends in .parquet or .jsonl is the
/// training split, with the others and the card beside it. Any other is a folder, as the Hugging Face hub has them.
///
/// The card's last line has a digest of each file, and of the card. A file that the user did not name is replaced or
/// removed only if it is as an export left it; else the constructor or `add` throws a UserError.
class DatasetFiles {
 public:
  DatasetFiles(const Parquet& parquet, DatasetOutput output, DatasetFormat format, nlohmann::ordered_json types);

  bool is_folder() const;
  void add(const std::string& split, const nlohmann::ordered_json& row);
  /// Nothing is on disk before this, nor after it if there were no rows.
  void close();

  DatasetSummary summary;

 private:
  std::string path_of(const std::string& split) const;
  std::string card_path() const;
  std::string card_text() const;
  std::string name_in_card(const std::string& path) const;
  void read_old_card();
  bool is_as_written(const std::string& path) const;
  void check(const std::string& path) const;
  void remove_stale_splits();

  const Parquet& parquet_;
  std::string output_;
  std::function<void(const std::string&)> guard_;
  DatasetFormat format_;
  nlohmann::ordered_json types_;
  std::map<std::string, std::unique_ptr<RowSink>> sinks_;
  std::map<std::string, std::string> digests_;  ///< by path from the card's folder
};

}  // namespace kw
