#include "data/formats/table.h"

#include <fmt/core.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/staged_file.h"
#include "data/formats/column_types.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kBlank = " \t\r\n";

[[noreturn]] void cannot(std::string_view verb, const std::string& path) {
  throw UserError(fmt::format("cannot {} {}: {}", verb, path, std::strerror(errno)));
}

std::string head_of(const std::string& path) {
  std::error_code reported_below;
  // A table is read more than once, and a pipe cannot be.
  if (std::filesystem::is_other(path, reported_below)) return "";
  std::ifstream file(path, std::ios::binary);
  std::string head(256, '\0');
  file.read(head.data(), std::ssize(head));
  if (!file.is_open() || file.bad()) cannot("read", path);
  head.resize(file.gcount());
  return head;
}

bool names_json_lines(const std::string& path) { return path.ends_with(".jsonl") || path.ends_with(".json"); }

/// Writes out of sight, and takes the file's place when all is written.
class WholeTable : public RowSink {
 public:
  WholeTable(const Parquet& parquet, const std::string& path, const Json& types)
      : path_(path),
        kind_(names_json_lines(path) ? TableKind::json_lines : TableKind::parquet),
        staged_(path),
        types_(types) {
    naming_the_file([&] { sink_ = parquet.create(kind_, staged_.handle(), types_.storable_type()); });
  }

  void add(const Json& row) override {
    naming_the_file([&] { kind_ == TableKind::parquet ? sink_->add(types_.storable_value(row)) : sink_->add(row); });
  }
  void close() override {
    naming_the_file([&] { sink_->close(); });
    staged_.commit();
  }

 private:
  void naming_the_file(const std::function<void()>& work) const {
    try {
      work();
    } catch (const UserError& error) {
      throw UserError(fmt::format("cannot write {}: {}", path_, error.what()));
    }
  }

  std::string path_;
  TableKind kind_;
  StagedFile staged_;
  ColumnType types_;
  std::unique_ptr<RowSink> sink_;
};

}  // namespace

bool is_parquet(const std::string& path) { return head_of(path).starts_with("PAR1"); }

bool is_table(const std::string& path) {
  const std::string head = head_of(path);
  const size_t first = head.find_first_not_of(kBlank, head.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  return is_parquet(path) || names_a_table(path) || (first != std::string::npos && head[first] == '{');
}

bool names_a_table(const std::string& path) { return path.ends_with(".parquet") || names_json_lines(path); }

Json read_table(const Parquet& parquet, const std::string& path, const TakeRow& take) {
  const TableKind kind = is_parquet(path) ? TableKind::parquet : TableKind::json_lines;
  const std::string head = head_of(path);
  if (head.empty()) throw UserError(path + " is empty, or is not a plain file");
  if (head.starts_with("\xFF\xFE") || head.starts_with("\xFE\xFF"))
    throw UserError(path + " is UTF-16; save it as UTF-8");
  if (kind != TableKind::parquet && (path.ends_with(".parquet") || head.find('\0') != std::string::npos)) {
    throw UserError(path + " is neither Parquet nor JSON Lines in UTF-8; is it compressed, or only a pointer to one?");
  }
  int64_t number = 0;
  return parquet.read(kind, path, [&](Json row) {
    ++number;
    if (!row.is_null()) take(number, std::move(row));
  });
}

std::unique_ptr<RowSink> create_table(const Parquet& parquet, const std::string& path, const Json& types) {
  std::error_code missing;
  if (std::filesystem::is_directory(path, missing) || is_stream(path)) {
    throw UserError(fmt::format("{} is not a plain file; give -o a file's name", path));
  }
  return std::make_unique<WholeTable>(parquet, path, types);
}

}  // namespace kw
