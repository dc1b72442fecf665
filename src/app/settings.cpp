#include "app/settings.h"

#include <glob.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/parallel.h"

namespace kw {

namespace {

std::vector<std::string> visible_devices(const char* variable, const char* files) {
  std::vector<std::string> found;
  if (const char* listed = std::getenv(variable)) {
    std::istringstream names(listed);
    for (std::string name; std::getline(names, name, ',');) found.push_back(name);
    return found;
  }
  glob_t devices{};
  glob(files, 0, nullptr, &devices);
  while (found.size() < devices.gl_pathc) found.push_back(std::to_string(found.size()));
  globfree(&devices);
  return found;
}

}  // namespace

Request read_request(const Settings& settings, Action action, const std::string& task_path,
                     const std::string& candidate_path) {
  Request request = settings.request;
  request.action = action;
  request.task.source = read_source(task_path);
  if (action != Action::optimize) request.candidate = read_source(candidate_path);
  return request;
}

bool is_for_ascend(const Settings& settings) {
  const OptimizeOptions& options = settings.request.options;
  if (!options.chip.empty()) return chip_named(options.chip).npu.has_value();
  const bool has_only_npus = !settings.no_gpu && visible_gpus().empty() && !visible_npus().empty();
  return options.target == Target::Ascend || (options.target == Target::Fastest && has_only_npus);
}

ForkServerConfig server_config(const Settings& settings) {
  const bool is_ascend = is_for_ascend(settings);
  const bool has_npu = is_ascend && !settings.no_gpu && !visible_npus().empty();
  ForkServerConfig config{.python = settings.python,
                          .cache_dir = state_folder() + "/kernels",
                          .use_gpu = !settings.no_gpu && !is_ascend,
                          .gpu = settings.gpu,
                          .npu = has_npu ? visible_npus()[0] : "",
                          .reuses_workers = settings.runs_own_code_only};
  for (const std::string& path : settings.allow_read) {
    if (!std::filesystem::exists(path)) throw UserError("--allow-read " + path + ": there is no such file or folder");
    config.readable.push_back(std::filesystem::absolute(path).lexically_normal());
  }
  return config;
}

std::vector<std::string> visible_gpus() { return visible_devices("CUDA_VISIBLE_DEVICES", "/dev/nvidia[0-9]*"); }
std::vector<std::string> visible_npus() { return visible_devices("ASCEND_RT_VISIBLE_DEVICES", "/dev/davinci[0-9]*"); }

int jobs_per_station(const Settings& settings) {
  constexpr int kMost = 16;  // each job's CUDA contexts take device memory
  const int gpus =
      std::max<int>(1, settings.no_gpu ? 1 : (is_for_ascend(settings) ? visible_npus() : visible_gpus()).size());
  return settings.jobs.value_or(std::clamp(core_count() / gpus, 1, kMost));
}

}  // namespace kw
