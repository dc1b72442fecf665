#include "app/bench/task_folder.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>

#include "app/output.h"
#include "base/error.h"
#include "base/files.h"
#include "data/formats/claim.h"
#include "data/formats/table.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

bool draws_inputs(const std::string& text) {
  return text.find("get_inputs") != std::string::npos || text.find("input_shapes") != std::string::npos;
}

std::string task_name(fs::path relative) {
  return relative.extension() == ".py" ? relative.replace_extension() : relative;
}

/// Takes the number off the front of `text`.
std::optional<uint64_t> take_number(std::string_view& text) {
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) return std::nullopt;
  text.remove_prefix(end - text.data());
  return number;
}

bool globs(const std::string& pattern, const std::string& text) {
  return fnmatch(pattern.c_str(), text.c_str(), FNM_CASEFOLD) == 0;
}

bool selects_file(const std::string& pattern, const std::string& file) {
  std::string_view rest = pattern;
  const std::optional<uint64_t> first = take_number(rest);
  std::optional<uint64_t> last = first;
  if (first && rest.starts_with('-')) {
    rest.remove_prefix(1);
    last = take_number(rest);
  }
  if (first && last && rest.empty()) {
    std::string_view name = file;
    const std::optional<uint64_t> number = take_number(name);
    return number && *first <= *number && *number <= *last;
  }
  return globs(pattern.find_first_of("*?[") == std::string::npos ? "*" + pattern + "*" : pattern, file);
}

}  // namespace

std::vector<TaskFile> find_tasks(const std::string& path, const std::vector<std::string>& excluded) {
  std::error_code missing;
  if (!fs::is_directory(path, missing)) {
    read_file(path);
    return {{task_name(fs::path(path).filename()), path}};
  }
  std::vector<TaskFile> tasks;
  try {
    for (auto entry = fs::recursive_directory_iterator(path); entry != fs::end(entry); ++entry) {
      const fs::path& file = entry->path();
      const auto is_this = [&](const std::string& other) { return fs::equivalent(file, other, missing); };
      if (file.filename().string().starts_with('.') || std::any_of(excluded.begin(), excluded.end(), is_this)) {
        entry.disable_recursion_pending();
      } else if (entry->is_regular_file() && (file.extension() == ".py" || !file.has_extension()) &&
                 draws_inputs(read_file(file))) {
        tasks.push_back({task_name(file.lexically_relative(path)), file});
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw UserError(fmt::format("cannot read {}: {}", path, error.code().message()));
  }
  std::sort(tasks.begin(), tasks.end(), [](const TaskFile& left, const TaskFile& right) {
    return strverscmp(left.name.c_str(), right.name.c_str()) < 0;
  });
  const auto twin = std::adjacent_find(tasks.begin(), tasks.end(), [](auto& a, auto& b) { return a.name == b.name; });
  if (twin != tasks.end()) throw UserError(fmt::format("{} and {} have the same name", twin->path, (twin + 1)->path));
  return tasks;
}

static std::vector<TaskFile> tasks_in_table(const Parquet& parquet, const std::string& path) {
  std::vector<TaskFile> tasks;
  const auto skip = [&](int64_t number, const std::string& fault) {
    print_progress(fmt::format("warning: {}: row {} is skipped: {}", path, number, fault));
  };
  const auto take = [&](int64_t number, DatasetFormat /*format*/, const auto& /*row*/, Claim claim) {
    Source& source = claim.task.source;
    if (source.text.empty()) return skip(number, "it has no task that could run");
    const std::string name = fmt::format("{}_{}", number, source.name);
    source.name = name + ".py";
    tasks.push_back({name, path, std::move(claim.task)});
  };
  read_claims(parquet, path, {take, skip});
  return tasks;
}

std::vector<TaskFile> tasks_at(const Parquet& parquet, const std::string& path,
                               const std::vector<std::string>& excluded) {
  std::error_code missing;
  std::vector<TaskFile> tasks =
      fs::is_regular_file(path, missing) && is_table(path) ? tasks_in_table(parquet, path) : find_tasks(path, excluded);
  if (tasks.empty())
    throw UserError(fmt::format("{} holds no task files: none defines get_inputs or input_shapes", path));
  return tasks;
}

bool is_chosen(const std::vector<std::string>& only, const std::vector<std::string>& skip, const std::string& name) {
  const auto any = [&](const std::vector<std::string>& patterns) {
    return std::any_of(patterns.begin(), patterns.end(), [&](auto& pattern) { return selects(pattern, name); });
  };
  return (only.empty() || any(only)) && !any(skip);
}

bool selects(const std::string& pattern, const std::string& name) {
  const fs::path wanted = task_name(pattern);
  const fs::path task = name;
  return (!wanted.has_parent_path() || globs(wanted.parent_path(), task.parent_path())) &&
         selects_file(wanted.filename(), task.filename());
}

}  // namespace kw
