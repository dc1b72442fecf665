#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "app/cli/commands.h"
#include "app/output.h"
#include "base/csv_rows.h"
#include "base/error.h"
#include "base/files.h"
#include "judge/diagnose/diagnosis.h"
#include "judge/diagnose/msprof.h"
#include "judge/diagnose/ncu.h"
#include "judge/diagnose/tool_output.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

/// A log as its tool printed it, without what a terminal, an editor or a web page added.
std::string plain_log(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    std::string line(take_line(text));
    for (size_t at = 0; (at = line.find("\u00A0", at)) != std::string::npos;) line.replace(at, 2, " ");
    for (size_t at = 0; (at = line.find("\x1B[", at)) != std::string::npos;) {
      line.erase(at, std::min(line.find_first_not_of("0123456789;", at + 2), line.size()) + 1 - at);
    }
    plain += line.substr(0, line.find_last_not_of(" \r\n") + 1) + "\n";
  }
  return plain;
}

/// Nothing means that the text was read, and shows no fault.
std::vector<Diagnosis> diagnose_text(const std::string& text, const std::string& chip) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) throw UserError("it is UTF-16; save it as UTF-8");
  if (text.find('\0') != std::string::npos) {
    throw UserError(
        "it is not text in UTF-8; save a workbook as CSV, and print a report with `ncu --import FILE --csv`");
  }
  if (text.find_first_not_of(" \t\r\n") == std::string::npos) throw UserError("it is empty");
  if (const auto tasks = read_msprof(text)) {
    if (tasks->empty()) throw UserError("msprof's table has no kernel with a duration");
    return diagnose_msprof(*tasks, chip.empty() ? nullptr : &chip_named(chip));
  }
  const auto launches = read_ncu(text);
  if (launches && launches->empty()) {
    throw UserError(fmt::format("ncu's table has none of the metrics that are needed; run `ncu --csv --metrics {}`",
                                ncu_metrics()));
  }
  const std::string log = plain_log(text);
  std::vector<Diagnosis> found = diagnose_log(log);
  if (found.empty() && !launches && parse_ptxas(log).empty() &&
      log.find("ERROR SUMMARY: 0 errors") == std::string::npos) {
    throw UserError(
        "it has no header of a table of `ncu --csv` or msprof, no output of `ptxas -v`, and no known error of "
        "compute-sanitizer, Triton, Triton-Ascend or nvcc");
  }
  return found;
}

}  // namespace

int run_diagnose(const Settings& settings) {
  const std::string text = read_file(settings.task_path);
  std::vector<Diagnosis> found;
  try {
    found = diagnose_text(text, settings.request.options.chip);
  } catch (const UserError& error) {
    throw UserError(printable(fmt::format("cannot read {}: {}", settings.task_path, error.what())));
  }
  if (settings.json) {
    print_json({{"diagnosis", Json(nlohmann::json(found))}});
    return kExitPass;
  }
  for (const Diagnosis& diagnosis : found) {
    print(printable(fmt::format("{}{}{}\n  cause     {}\n  fix       {}\n  evidence  {}\n", diagnosis.kind,
                                diagnosis.kernel.empty() ? "" : " in " + diagnosis.kernel,
                                diagnosis.line ? fmt::format(", line {}", *diagnosis.line) : "", diagnosis.cause,
                                diagnosis.fix, diagnosis.evidence)));
  }
  if (found.empty()) print("It shows no fault.\n");
  return kExitPass;
}

}  // namespace kw
