#include "app/bench/bench_inputs.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "store/json_lines.h"

namespace kw {

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

/// What running a package leaves beside it.
constexpr std::array kNoData{".pyc", ".log", ".out"};

/// Of the names and bytes of the code at `root`. Other files are known by their sizes and times if `with_data` is set.
std::string digest_of_tree(const fs::path& root, bool with_data, const std::string& skipped = "") {
  std::set<std::string> entries;
  std::error_code unreadable;
  const auto enter = [&](const fs::path& file) {
    const std::string name = file.lexically_relative(root);
    if (file.extension() == ".py" || file.extension() == ".so") {
      entries.insert(name + digest_of_file(file));
    } else if (with_data && std::count(kNoData.begin(), kNoData.end(), file.extension()) == 0) {
      entries.insert(fmt::format("{} {} {}", name, fs::file_size(file, unreadable),
                                 fs::last_write_time(file, unreadable).time_since_epoch().count()));
    }
  };
  if (fs::is_regular_file(root, unreadable)) enter(root);
  fs::recursive_directory_iterator entry(root, fs::directory_options::skip_permission_denied, unreadable);
  for (; entry != fs::end(entry); entry.increment(unreadable)) {
    const fs::path& path = entry->path();
    if (path.filename().string().starts_with('.') || fs::equivalent(path, skipped, unreadable) ||
        fs::equivalent(path, state_folder(), unreadable)) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file(unreadable)) {
      enter(path);
    }
  }
  return digest(join(entries, "\n"));
}

}  // namespace

std::string build_digest() {
  Dl_info library{};
  ensure(dladdr(reinterpret_cast<void*>(&build_digest), &library) != 0, "this code is in a file");
  return digest_of_tree(fs::path(library.dli_fname).parent_path(), /*with_data=*/false);
}

BenchInputs::BenchInputs(const Settings& settings) : settings_(settings) {
  Json shared = {settings.request.options.tune_in_interpreter};
  for (const std::string& path : settings.allow_read) {
    shared.push_back(digest_of_tree(path, /*with_data=*/true, settings.output));
  }
  if (const ModelSettings& model = settings.model; !model.endpoint.url.empty()) {
    const WritingLimits& limits = model.limits;
    shared.push_back({model.endpoint.url, model.endpoint.model, model.endpoint.temperature.value_or(-1),
                      model.prompt_path.empty() ? "" : read_file(model.prompt_path), model.from_scratch, model.examples,
                      limits.samples, limits.turns, limits.token_budget, limits.reply_tokens, limits.feedback_bytes});
  }
  shared_ = json_line(shared);
}

std::string BenchInputs::digest_of(const Request& request) const {
  // By what is left out, so that a new setting counts from the start.
  Json inputs = request_json(request);
  for (const char* field : {"task_name", "candidate_name", "timeout"}) inputs.erase(field);
  return digest(json_line(inputs) + shared_);
}

std::string BenchInputs::first_digest_of(const Request& request) const {
  const Task& task = request.task;
  const OptimizeOptions& options = request.options;
  if (options.target != Target::Fastest || !options.chip.empty()) return "";
  Json inputs = {task.source.text,
                 task.entry_point,
                 task.overrides,
                 name_of(task.precision),
                 options.judge.peers,
                 name_of(options.judge.rules),
                 request.action == Action::optimize,
                 options.judge.allow_library,
                 request.candidate.text};
  if (task.is_eval) inputs.push_back("eval");
  if (task.is_training) inputs.push_back("train");
  if (options.capture.is_frozen || !options.capture.dynamic_axes.empty()) {
    inputs.push_back({options.capture.is_frozen, options.capture.dynamic_axes});
  }
  if (const ModelSettings& model = settings_.model; !model.endpoint.url.empty()) {
    inputs.push_back({model.endpoint.model, model.from_scratch, model.limits.samples, model.limits.turns});
  }
  return first_digest(json_line(inputs));
}

}  // namespace kw
