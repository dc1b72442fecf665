#include "data/formats/dataset_files.h"

#include <fmt/core.h>

#include <array>
#include <filesystem>

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "data/formats/table.h"
#include "store/json_lines.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTags = "tags:\n- kernelwright\n";
constexpr std::string_view kShard = "-00000-of-00001.parquet";
constexpr std::string_view kSeal = "\n<!-- digests: ";
constexpr std::string_view kSealEnd = " -->\n";
constexpr size_t kMostListed = 200;

constexpr std::array<std::string_view, 7> kAbout{
    "Modules and kernels that compute the same, in the columns of KernelBook. `synthetic` marks a module that a rule "
    "or "
    "a model wrote.",
    "Conversations that end in a kernel that passed strict rules. Prompts and feedback are what the model saw where "
    "that "
    "is known, and else a rule's and the judge's. The assistant's code is by the authors below.",
    "Tasks for reinforcement learning with verl, in the columns of Dr. Kernel's data. A rule wrote the prompts. "
    "`extra_info.type` is `synthetic` for a task that a rule wrote.",
    "A row for each attempt, in the columns of PallasBench. `Framework` and `Backend` say what the code in the `JAX_` "
    "and `Pallas_` columns really is, and `LLM_Model` who or what wrote it.",
    "Kernels that failed, with the judge's real log and a fix that passed. A rule wrote the statements and the "
    "analyses. `compiler_exception_class` is the kind of the judge's diagnosis.",
    "Source files, as their authors wrote them. Their repositories' licences apply.",
    "Two answers to one prompt, as TRL's trainers take them. `reason` is the status of the rejected one, or `slower`. "
    "A rule wrote the prompts that no model is known to have seen.",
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

DatasetFiles::DatasetFiles(const Parquet& parquet, DatasetOutput output, DatasetFormat format,
                           nlohmann::ordered_json types)
    : parquet_(parquet),
      output_(std::move(output.path)),
      guard_(std::move(output.guard)),
      format_(format),
      types_(std::move(types)) {
  std::error_code missing;
  if (is_folder() && fs::exists(output_, missing) && !fs::is_directory(output_, missing)) {
    throw UserError(fmt::format("-o {} is neither a folder, nor a name that ends in .parquet or .jsonl", output_));
  }
  if (!is_folder()) guard_(output_);
  guard_(card_path());
  if (fs::exists(card_path(), missing)) read_old_card();
}

void DatasetFiles::read_old_card() {
  const std::string card = read_file(card_path());
  const size_t seal = card.rfind(kSeal);
  const auto refuse = [&](std::string_view what) {
    return UserError(fmt::format("the dataset's card would replace {}, which {}; move it, or give -o another name",
                                 card_path(), what));
  };
  if (card.find(kTags) == std::string::npos) throw refuse("is not a card");
  if (seal != std::string::npos) {
    const std::string_view rest = std::string_view(card).substr(seal + kSeal.size());
    const auto listed = nlohmann::json::parse(rest.substr(0, rest.size() - kSealEnd.size()), nullptr, false);
    if (!listed.is_object() || listed.value("card", "") != digest(card.substr(0, seal)))
      throw refuse("has been edited");
    listed.at("files").get_to(digests_);
    return;
  }
  // A card of the first release only names its files. They were written before it.
  constexpr std::string_view kPath = "\n    path: ";
  for (size_t at = 0; (at = card.find(kPath, at)) != std::string::npos;) {
    at += kPath.size();
    const auto name = nlohmann::json::parse(card.substr(at, card.find('\n', at) - at), nullptr, false);
    const fs::path path = fs::path(card_path()).parent_path() / (name.is_string() ? name.get<std::string>() : "");
    std::error_code missing;
    if (fs::is_regular_file(path, missing) && fs::last_write_time(path) <= fs::last_write_time(card_path())) {
      digests_[name] = digest_of_file(path);
    }
  }
}

std::string DatasetFiles::name_in_card(const std::string& path) const {
  return (is_folder() ? "data/" : "") + fs::path(path).filename().string();
}

bool DatasetFiles::is_as_written(const std::string& path) const {
  const auto listed = digests_.find(name_in_card(path));
  std::error_code missing;
  return listed != digests_.end() && fs::is_regular_file(path, missing) && digest_of_file(path) == listed->second;
}

void DatasetFiles::check(const std::string& path) const {
  guard_(path);
  std::error_code missing;
  if (path == output_ || !fs::exists(path, missing) || is_as_written(path)) return;
  throw UserError(fmt::format(
      "the dataset would replace {}, which is not as an export wrote it; move it, or give -o another name", path));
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
  if (!sink) {
    check(path_of(split));
    sink = create_table(parquet_, path_of(split), types_);
  }
  sink->add(row);
  ++summary.rows;
  ++summary.splits[split];
}

/// A split that an earlier export wrote to this output, and this one does not, would overlap with these.
void DatasetFiles::remove_stale_splits() {
  std::erase_if(digests_, [&](const auto& listed) {
    const std::string name = fs::path(listed.first).filename();
    const std::string split = is_folder() ? name.substr(0, name.find('-')) : "test";
    const std::string path = path_of(split);
    if (sinks_.contains(split) || name_in_card(path) != listed.first || !is_as_written(path)) return false;
    try {
      guard_(path);
    } catch (const UserError&) {
      return false;
    }
    std::error_code stays;
    return fs::remove(path, stays);
  });
}

void DatasetFiles::close() {
  if (sinks_.empty()) return;
  for (const auto& [split, sink] : sinks_) {
    sink->close();
    const std::string& path = summary.files.emplace_back(path_of(split));
    digests_[name_in_card(path)] = digest_of_file(path);
  }
  remove_stale_splits();
  const std::string text = card_text();
  write_file(summary.card = card_path(),
             fmt::format("{}{}{}{}", text, kSeal, json_line({{"card", digest(text)}, {"files", digests_}}), kSealEnd));
}

std::string DatasetFiles::card_text() const {
  std::string text = fmt::format("---\n{}configs:\n- config_name: default\n  data_files:\n", kTags);
  for (const auto& [split, rows] : summary.splits) {
    text += fmt::format("  - split: {}\n    path: {}\n", split, json_line(name_in_card(path_of(split))));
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
