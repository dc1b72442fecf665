#include "data/dataset_files.h"

#include <fmt/core.h>

#include <array>
#include <filesystem>

#include "base/error.h"
#include "base/files.h"
#include "data/table.h"
#include "store/json_lines.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTags = "tags:\n- kernelwright\n";
constexpr std::string_view kShard = "-00000-of-00001.parquet";
constexpr size_t kMostListed = 200;

constexpr std::array<std::string_view, 6> kAbout{
    "Modules and kernels that compute the same, in the columns of KernelBook. `synthetic` marks a module that a rule "
    "or "
    "a model wrote.",
    "Conversations that end in a kernel that passed. A rule wrote the system's and the user's messages, and feedback "
    "is "
    "the judge's. The assistant's code is by the authors below.",
    "Tasks for reinforcement learning with verl, in the columns of Dr. Kernel's data. A rule wrote the prompts. "
    "`extra_info.type` is `synthetic` for a task that a rule wrote.",
    "A row for each attempt, in the columns of PallasBench. `Framework` and `Backend` say what the code in the `JAX_` "
    "and `Pallas_` columns really is, and `LLM_Model` who or what wrote it.",
    "Kernels that failed, with the judge's real log and a fix that passed. A rule wrote the statements and the "
    "analyses. `compiler_exception_class` is the kind of the judge's diagnosis.",
    "Source files, as their authors wrote them. Their repositories' licences apply.",
};

/// Others' words, safe in a table's cell.
std::string cell(std::string text) {
  std::erase_if(text, [](unsigned char c) { return c < ' ' || c == '`' || c == '|'; });
  return "`" + text + "`";
}

std::string section(std::string_view title, const DatasetSummary::Counts& counts, std::string_view words = "") {
  if (counts.empty()) return "";
  std::string text = fmt::format("\n## {}\n\n{}{}| | rows |\n|---|---|\n", title, words, words.empty() ? "" : "\n\n");
  size_t listed = 0;
  for (const auto& [name, count] : counts) {
    if (++listed > kMostListed) return text + fmt::format("\nAnd {} more.\n", counts.size() - kMostListed);
    text += fmt::format("| {} | {} |\n", cell(name), count);
  }
  return text;
}

}  // namespace

DatasetFiles::DatasetFiles(const Parquet& parquet, std::string output, DatasetFormat format,
                           nlohmann::ordered_json types)
    : parquet_(parquet), output_(std::move(output)), format_(format), types_(std::move(types)) {
  std::error_code missing;
  if (is_folder() && fs::exists(output_, missing) && !fs::is_directory(output_, missing)) {
    throw UserError(fmt::format("-o {} is neither a folder, nor a name that ends in .parquet or .jsonl", output_));
  }
  if (fs::exists(card_path(), missing) && read_file(card_path()).find(kTags) == std::string::npos) {
    throw UserError(fmt::format("the dataset's card would replace {}; give -o another name", card_path()));
  }
}

bool DatasetFiles::is_folder() const { return !names_a_table(output_); }

std::string DatasetFiles::path_of(const std::string& split) const {
  if (is_folder()) return fs::path(output_) / "data" / fmt::format("{}{}", split, kShard);
  if (split == "train") return output_;
  return fs::path(output_).replace_extension(split + fs::path(output_).extension().string());
}

std::string DatasetFiles::card_path() const {
  return is_folder() ? fs::path(output_) / "README.md" : fs::path(output_).replace_extension("README.md");
}

void DatasetFiles::add(const std::string& split, const nlohmann::ordered_json& row) {
  std::unique_ptr<RowSink>& sink = sinks_[split];
  if (!sink) sink = create_table(parquet_, path_of(split), types_);
  sink->add(row);
  ++summary.rows;
  ++summary.splits[split];
}

void DatasetFiles::close() {
  if (sinks_.empty()) return;
  std::error_code missing;
  const std::string old_card = fs::exists(card_path(), missing) ? read_file(card_path()) : "";
  for (const auto& [split, sink] : sinks_) {
    sink->close();
    summary.files.push_back(path_of(split));
  }
  // A split that an earlier export wrote here, and this one does not, would overlap with these.
  constexpr std::string_view kSplit = "  - split: ";
  for (size_t at = 0; (at = old_card.find(kSplit, at)) != std::string::npos;) {
    at += kSplit.size();
    const std::string split =
        old_card.substr(at, old_card.find_first_not_of("abcdefghijklmnopqrstuvwxyz_0123456789", at) - at);
    if (!sinks_.contains(split)) fs::remove(path_of(split), missing);
  }
  write_file(summary.card = card_path(), card_text());
}

std::string DatasetFiles::card_text() const {
  std::string text = fmt::format("---\n{}configs:\n- config_name: default\n  data_files:\n", kTags);
  for (const auto& [split, rows] : summary.splits) {
    const std::string name = fs::path(path_of(split)).filename();
    text += fmt::format("  - split: {}\n    path: {}\n", split, json_line((is_folder() ? "data/" : "") + name));
  }
  text += fmt::format("---\n\n# Kernels in the `{}` format\n\n{}\n", name_of(format_),
                      kAbout.at(static_cast<size_t>(format_)));
  return text + section("Splits", summary.splits) +
         section(
             "Where the labels come from", summary.judges,
             "Kernelwright's judge ran these rows. What it did not measure is null; the interpreter times nothing.") +
         section(
             "Who wrote the kernels", summary.authors,
             "`compiler`, `repair`, `template` and `fault` are Kernelwright's rules. Others are models' names, or as "
             "given to `--author`.") +
         section("Sources and licences", summary.sources) +
         section("Rows from other datasets", summary.imported,
                 "These keep their text, labels, credit and licences. A label that is not verified is only a claim.") +
         section("Left out", summary.left_out);
}

}  // namespace kw
