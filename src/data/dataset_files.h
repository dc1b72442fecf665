#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "data/format.h"
#include "data/parquet.h"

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

/// A dataset being written: a file for each split, and a card. An output that ends in .parquet or .jsonl is the
/// training split, with the others and the card beside it. Any other is a folder, as the Hugging Face hub has them.
class DatasetFiles {
 public:
  /// Throws a UserError rather than replace a README.md that is not a card of ours.
  DatasetFiles(const Parquet& parquet, std::string output, DatasetFormat format, nlohmann::ordered_json types);

  bool is_folder() const;
  void add(const std::string& split, const nlohmann::ordered_json& row);
  /// Nothing is on disk before this, nor after it if there were no rows.
  void close();

  DatasetSummary summary;

 private:
  std::string path_of(const std::string& split) const;
  std::string card_path() const;
  std::string card_text() const;

  const Parquet& parquet_;
  std::string output_;
  DatasetFormat format_;
  nlohmann::ordered_json types_;
  std::map<std::string, std::unique_ptr<RowSink>> sinks_;
};

}  // namespace kw
