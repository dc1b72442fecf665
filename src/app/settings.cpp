#include "app/settings.h"

#include "base/files.h"

namespace kw {

Task read_task(const Settings& settings, const std::string& path) {
  Task task = settings.task;
  task.source = read_source(path);
  return task;
}

ForkServerConfig server_config(const Settings& settings) {
  return {.python = settings.python, .cache_dir = state_folder() + "/kernels", .use_gpu = !settings.no_gpu};
}

}  // namespace kw
