#include "app/settings.h"

#include <glob.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "base/files.h"
#include "base/parallel.h"

namespace kw {

Request read_request(const Settings& settings, Action action, const std::string& task_path,
                     const std::string& candidate_path) {
  Request request = settings.request;
  request.action = action;
  request.task.source = read_source(task_path);
  if (action != Action::optimize) request.candidate = read_source(candidate_path);
  return request;
}

ForkServerConfig server_config(const Settings& settings) {
  return {.python = settings.python, .cache_dir = state_folder() + "/kernels", .use_gpu = !settings.no_gpu};
}

std::vector<std::string> visible_gpus() {
  std::vector<std::string> gpus;
  if (const char* listed = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream names(listed);
    for (std::string name; std::getline(names, name, ',');) gpus.push_back(name);
    return gpus;
  }
  glob_t devices{};
  glob("/dev/nvidia[0-9]*", 0, nullptr, &devices);
  while (gpus.size() < devices.gl_pathc) gpus.push_back(std::to_string(gpus.size()));
  globfree(&devices);
  return gpus;
}

int jobs_per_station(const Settings& settings) {
  constexpr int kMost = 16;  // each job's CUDA contexts take device memory
  const int gpus = std::max<int>(1, settings.no_gpu ? 1 : visible_gpus().size());
  return settings.jobs.value_or(std::clamp(core_count() / gpus, 1, kMost));
}

}  // namespace kw
