#include "app/session.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "app/output.h"
#include "base/error.h"
#include "base/files.h"
#include "store/json_lines.h"

namespace kw {

Session::Session(const Settings& settings, int timing_workers)
    : cache_(settings.cache_path.empty() ? state_folder() + "/tuning.jsonl" : settings.cache_path),
      archive_(state_folder() + "/archive.sqlite"),
      server_(server_config(settings)),
      judge_(server_),
      optimizer_(server_, judge_, cache_, timing_workers) {}

Archived<Optimized> Session::optimize(const Task& task, const OptimizeOptions& options) {
  Optimized optimized = optimizer_.optimize(task, options);
  Provenance provenance{"compiler"};
  for (const Rejection& rejection : optimized.rejections) {
    provenance.parent = keep(task, rejection.compilation.source, rejection.verdict, provenance);
  }
  std::optional<int64_t> attempt;
  if (optimized.compilation) attempt = keep(task, optimized.compilation->source, optimized.verdict, provenance);
  return {std::move(optimized), attempt};
}

Archived<Verdict> Session::judge(const Task& task, const Source& candidate, const JudgeOptions& options,
                                 const Provenance& provenance) {
  if (provenance.parent && !archive_.find(*provenance.parent)) {
    throw UserError(fmt::format("the archive has no attempt {} to be the parent", *provenance.parent));
  }
  const Verdict verdict = judge_.judge(task, candidate, options);
  return {verdict, keep(task, candidate.text, verdict, provenance)};
}

std::optional<int64_t> Session::keep(const Task& task, const std::string& candidate, const Verdict& verdict,
                                     const Provenance& provenance) {
  const nlohmann::ordered_json settings = {{"entry_point", task.entry_point},
                                           {"overrides", task.overrides},
                                           {"precision", name_of(task.precision)},
                                           {"eval", task.is_eval}};
  try {
    return archive_.add({task.source.name, task.source.text, json_line(settings), candidate,
                         json_line(verdict_json(verdict)), provenance.author, provenance.parent,
                         json_line(machine_json(machine()))});
  } catch (const UserError& error) {
    // A full disk must not cost the user a verdict that took minutes.
    print_progress(fmt::format("warning: the attempt was not archived: {}", error.what()));
    return std::nullopt;
  }
}

}  // namespace kw
