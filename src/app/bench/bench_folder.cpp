#include "app/bench/bench_folder.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <filesystem>

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "store/json_lines.h"

namespace kw {

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

bool is_result(const Json& row) {
  return row.is_object() && row.value("task", Json()).is_string() && row.contains("status") && row.contains("machine");
}

}  // namespace

BenchFolder::BenchFolder(const std::string& path) : path_(path), results_path_(path + "/results.jsonl"), files_(path) {
  std::error_code missing;
  // Before the reading, so that a line that comes meanwhile is read twice, and not missed.
  read_new_lines(results_path_, bytes_read_);
  for (Json& row : read_json_lines(results_path_)) {
    if (!is_result(row)) throw UserError(results_path_ + " holds something other than results; give -o another name");
    enter(std::move(row), /*is_new=*/false);
  }
  const std::string summary = path + "/summary.json";
  if (fs::exists(summary, missing) && !Json::parse(read_file(summary), nullptr, false).contains("pass_kernelbench")) {
    throw UserError(summary + " is not a summary of results; move it, or give -o another name");
  }
  if (files_.is_unlisted()) adopt_earlier_files();
}

/// The first release kept no list of its files, but wrote each before the line that names it.
void BenchFolder::adopt_earlier_files() {
  const auto adopt = [&](const Json& entry) {
    const Json name = entry.value("output", Json());
    std::error_code missing;
    const fs::path file = fs::path(path_) / (name.is_string() ? name.get<std::string>() : "");
    if (fs::is_regular_file(file, missing) && fs::last_write_time(file) <= fs::last_write_time(results_path_)) {
      files_.adopt(name);
    }
  };
  for (const auto& [task, lines] : lines_) {
    for (const Line& line : lines) {
      adopt(line.row);
      for (const Json& rejection : line.row.value("rejected", Json())) adopt(rejection);
    }
  }
}

void BenchFolder::enter(Json row, bool is_new) {
  std::list<Line>& lines = lines_[row.at("task")];
  lines.push_front({std::move(row), is_new});
}

std::vector<const BenchFolder::Line*> BenchFolder::lines_of(const std::string& task) {
  const std::scoped_lock lock(mutex_);
  std::vector<const Line*> lines;
  for (const Line& line : lines_[task]) lines.push_back(&line);
  return lines;
}

void BenchFolder::refresh() {
  const std::scoped_lock lock(mutex_);
  for (const std::string& line : read_new_lines(results_path_, bytes_read_)) {
    Json row = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (is_result(row)) enter(std::move(row), /*is_new=*/true);
  }
}

std::shared_ptr<void> BenchFolder::claim(const std::string& task, bool waits) {
  std::unique_lock lock(mutex_);
  if (!claims_) {
    make_parent_folder(results_path_);
    claims_ = std::make_unique<OpenFile>(path_ + "/.kernelwright-lock", O_RDWR | O_CREAT, "write in " + path_);
  }
  lock.unlock();
  const auto byte = static_cast<int64_t>(number_of_digest(digest(task)) >> 2);
  if (!claims_->lock(waits, byte)) return nullptr;
  return {claims_.get(), [byte](OpenFile* claims) { claims->unlock(byte); }};
}

void BenchFolder::keep_files(const std::string& task, Outcome& outcome) {
  const auto keep = [&](Json& entry, const std::string& name, const std::string& source) {
    files_.write(name, source);
    entry["output"] = name;
    entry["output_digest"] = digest(source);
  };
  if (!outcome.source.empty()) keep(outcome.report, kernels_of(task), outcome.source);
  for (size_t i = 0, number = 1; i < outcome.rejected_sources.size(); ++number) {
    const std::string name = fmt::format("rejected/{}.{}.py", task, number);
    if (!files_.may_write(name)) continue;
    keep(outcome.report["rejected"][i], name, outcome.rejected_sources[i]);
    ++i;
  }
}

void BenchFolder::add(const Json& row) { append_line(results_path_, json_line(row)); }

void BenchFolder::write_summary(const Json& summary) { write_file(path_ + "/summary.json", json_line(summary) + "\n"); }

}  // namespace kw
