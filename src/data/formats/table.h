#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "data/formats/parquet.h"

// Files of rows: Parquet, or JSON Lines. Failures are UserErrors.
namespace kw {

/// By its first bytes, whatever its name.
bool is_table(const std::string& path);
bool is_parquet(const std::string& path);

/// Whether the name asks for a table: it ends in .parquet, .jsonl or .json.
bool names_a_table(const std::string& path);

/// `number` counts from 1; in JSON Lines it is the line's. A row that cannot be read comes as a text that says why.
using TakeRow = std::function<void(int64_t number, nlohmann::ordered_json row)>;

/// Reads the file as a stream. Gives the columns' types, or null if the file does not state them.
nlohmann::ordered_json read_table(const Parquet& parquet, const std::string& path, const TakeRow& take);

/// JSON Lines if the name ends in .jsonl or .json, else Parquet. The file appears, whole, when the sink is closed.
std::unique_ptr<RowSink> create_table(const Parquet& parquet, const std::string& path,
                                      const nlohmann::ordered_json& types);

}  // namespace kw
