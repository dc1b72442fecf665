#include "data/table.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "data/column_types.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kBlank = " \t\r\n";
constexpr int kMostDepth = 64;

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

Json parse_row(const std::string& line) {
  const auto within_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kMostDepth) throw UserError(fmt::format("it is nested more than {} deep", kMostDepth));
    return true;
  };
  try {
    Json row = Json::parse(line, within_depth);
    return row.is_object() ? std::move(row) : Json("it is not a JSON object");
  } catch (const Json::parse_error& error) {
    return fmt::format("it is not JSON in UTF-8, from byte {}", error.byte);
  } catch (const std::exception& error) {
    return error.what();
  }
}

class LineSink : public RowSink {
 public:
  explicit LineSink(const std::string& path) : file_(path, std::ios::binary) { check(); }

  void add(const Json& row) override {
    file_ << json_line(row) << '\n';
    check();
  }
  void close() override {
    file_.close();
    check();
  }

 private:
  void check() const {
    if (!file_) throw UserError(std::strerror(errno));
  }

  std::ofstream file_;
};

/// Writes beside the file, and renames when all is written.
class WholeTable : public RowSink {
 public:
  WholeTable(const Parquet& parquet, const std::string& path, const Json& types)
      : path_(path), partial_(fmt::format("{}.{}.partial", path, getpid())), types_(types) {
    make_parent_folder(path);
    naming_the_file([&] {
      sink_ = names_json_lines(path) ? std::make_unique<LineSink>(partial_)
                                     : parquet.create(partial_, storable_type(types));
    });
  }
  WholeTable(const WholeTable&) = delete;
  WholeTable& operator=(const WholeTable&) = delete;
  ~WholeTable() override { unlink(partial_.c_str()); }

  void add(const Json& row) override {
    naming_the_file([&] { names_json_lines(path_) ? sink_->add(row) : sink_->add(storable_value(row, types_)); });
  }
  void close() override {
    naming_the_file([&] { sink_->close(); });
    if (rename(partial_.c_str(), path_.c_str()) != 0) cannot("write", path_);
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
  std::string partial_;
  Json types_;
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
  int64_t number = 0;
  if (is_parquet(path)) return parquet.read(path, [&](Json row) { take(++number, std::move(row)); });
  const std::string head = head_of(path);
  if (head.empty()) throw UserError(path + " is empty, or is not a plain file");
  if (path.ends_with(".parquet") || head.find('\0') != std::string::npos) {
    throw UserError(path + " is neither Parquet nor JSON Lines in UTF-8; is it compressed, or only a pointer to one?");
  }
  std::ifstream file(path, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    ++number;
    if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
    if (line.find_first_not_of(kBlank) != std::string::npos) take(number, parse_row(line));
  }
  if (file.bad()) cannot("read", path);
  return {};
}

std::unique_ptr<RowSink> create_table(const Parquet& parquet, const std::string& path, const Json& types) {
  std::error_code missing;
  if (std::filesystem::is_directory(path, missing) || std::filesystem::is_other(path, missing)) {
    throw UserError(fmt::format("{} is not a plain file; give -o a file's name", path));
  }
  return std::make_unique<WholeTable>(parquet, path, types);
}

}  // namespace kw
