#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "app/data_commands.h"
#include "app/output.h"
#include "base/files.h"
#include "judge/diagnosis.h"
#include "judge/msprof.h"

namespace kw {

using Json = nlohmann::ordered_json;

int run_diagnose(const Settings& settings) {
  const std::string text = read_file(settings.task_path);
  const std::string& chip = settings.request.options.chip;
  const auto tasks = parse_msprof(text);
  const std::vector<Diagnosis> found =
      tasks ? diagnose_msprof(*tasks, chip.empty() ? nullptr : &chip_named(chip)) : diagnose_log(text);
  if (settings.json) {
    print_json({{"diagnosis", Json(nlohmann::json(found))}});
    return kExitPass;
  }
  for (const Diagnosis& diagnosis : found) {
    print(fmt::format("{}{}{}\n  cause     {}\n  fix       {}\n  evidence  {}\n", diagnosis.kind,
                      diagnosis.kernel.empty() ? "" : " in " + diagnosis.kernel,
                      diagnosis.line ? fmt::format(", line {}", *diagnosis.line) : "", diagnosis.cause, diagnosis.fix,
                      diagnosis.evidence));
  }
  if (found.empty())
    print(
        "Found nothing. This reads `ncu --csv`, msprof's CSV files, `ptxas -v`, compute-sanitizer, Triton, "
        "Triton-Ascend and nvcc.\n");
  return kExitPass;
}

}  // namespace kw
