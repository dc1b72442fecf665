#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "app/bench/scores.h"
#include "app/bench/task_folder.h"
#include "app/cli/commands.h"
#include "app/cli/data_session.h"
#include "app/cli/output_guard.h"
#include "app/output.h"
#include "app/report/runs.h"
#include "base/error.h"
#include "base/files.h"
#include "base/plural.h"
#include "data/json_view.h"
#include "data/record.h"
#include "data/tasks/task_text.h"
#include "data/text_diff.h"
#include "report_page.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostTextBytes = 200'000;

/// A task on one device, and its best attempt there.
struct Standing {
  Task task;
  Score score;
  int64_t attempt = 0;
  std::tuple<int, double> merit{-1, 0};
};

struct DeviceResults {
  std::map<std::string, Standing> tasks;
  std::map<std::string, int64_t> failures;
  std::vector<int64_t> attempts;
  Json environment;
  Runs runs;
};

/// The task's own id, or else its file and the folder that it is in, as `bench --only` would know it.
std::string label_of(const Record& record) {
  if (!record.rollout.task_id.empty()) return record.rollout.task_id;
  return std::filesystem::path(record.task.source.name).parent_path().filename() / short_name_of(record.task);
}

void enter(DeviceResults& results, const Record& record) {
  results.attempts.push_back(record.number);
  results.environment = record.environment;
  if (record.status != "pass") ++results.failures[failure_kind(record)];
  results.runs.enter(record);
  if (record.is_injected()) return;
  Json row = record.verdict;
  row["task"] = label_of(record);
  row["library_only"] = !record.earned_pass();
  row["peer_ms"] = Json::object();
  for (const auto& peer : value_at(record.verdict, "peers").items()) row["peer_ms"][peer.key()] = peer.value().at("ms");
  const Score score = score_of(row);
  const int rank = record.status == "pass" ? 3 : record.status == "bad_task" ? 2 : record.failed() ? 1 : 0;
  const std::tuple merit(rank, speedups_of(score)["eager"]);
  Standing& standing = results.tasks[FactBook::key_of(record.task)];
  if (merit >= standing.merit) standing = {record.task, score, record.number, merit};
}

bool is_on_roofline(const Score& score) { return score.status == "pass" && !score.library_only && score.candidate_ms; }

Json task_json(const Standing& standing, const FactBook& facts) {
  const Score& score = standing.score;
  Json json = {{"name", score.task},
               {"status", score.status},
               {"attempt", standing.attempt},
               {"library_only", score.library_only},
               {"speedups", speedups_of(score)}};
  if (!is_on_roofline(score)) return json;
  const TaskFacts& work = facts.of(standing.task);
  if (work.flops <= 0 || work.bytes <= 0) return json;
  json["flops_per_byte"] = work.flops / work.bytes;
  json["flops_per_s"] = work.flops / (*score.candidate_ms * 1e-3);
  return json;
}

/// For each baseline, the corners of the share of tasks whose own kernels are more than p times as fast.
Json curves_of(const std::vector<Score>& scores) {
  const auto judged = std::count_if(scores.begin(), scores.end(), [](auto& it) { return it.status != "bad_task"; });
  std::map<std::string, std::vector<double>> speedups;
  for (const Score& score : scores) {
    for (const auto& [baseline, speedup] : speedups_of(score)) {
      if (!score.library_only && (baseline == "eager" || baseline == "compile")) speedups[baseline].push_back(speedup);
    }
  }
  Json curves = Json::object();
  for (auto& [baseline, all] : speedups) {
    std::sort(all.begin(), all.end());
    all.insert(all.begin(), 0);
    for (size_t i = 0; i < all.size(); ++i) {
      curves[baseline].push_back({all[i], static_cast<double>(all.size() - 1 - i) / static_cast<double>(judged)});
    }
  }
  return curves;
}

Json roofs_of(const std::string& device) {
  const Chip* chip = gpu_named_in(device);
  if (chip == nullptr) return {};
  return {
      {"bytes_per_s", chip->memory_bytes_per_s},
      {"flops_per_s", {{"float32", chip->float32_flops}, {"TF32", chip->tf32_flops}, {"float16", chip->half_flops}}}};
}

std::string cut(const std::string& text) {
  return text.size() <= kMostTextBytes ? text : text.substr(0, kMostTextBytes) + "\n[cut: the archive has the rest]\n";
}

Json attempt_json(Archive& archive, int64_t number) {
  const Record record = read_record(archive, number);
  Json json = {
      {"number", number},
      {"task", label_of(record)},
      {"author", record.author},
      {"kind", record.status == "pass" ? "" : failure_kind(record)},
      {"parent", record.parent ? Json(*record.parent) : Json()},
      {"reference", cut(settled_text(record.task))},
      {"code", cut(record.code.empty() ? record.reply : record.code)},
      {"diff", record.parent ? cut(unified_diff(read_record(archive, *record.parent).code, record.code)) : ""}};
  for (const char* field :
       {"status", "message", "speedup", "candidate_ms", "reference_ms", "library_calls", "diagnosis", "notes", "log"}) {
    json[field] = value_at(record.verdict, field);
  }
  return json;
}

Json device_json(DataSession& session, const std::string& device, const DeviceResults& results, size_t most) {
  std::vector<Task> timed;
  std::vector<Score> scores;
  for (const auto& [key, standing] : results.tasks) {
    scores.push_back(standing.score);
    if (is_on_roofline(standing.score)) timed.push_back(standing.task);
  }
  FactBook facts(session.context());
  facts.learn(timed);
  Json json = {{"device", device},
               {"environment", results.environment},
               {"summary", summary_json(summarise(scores))},
               {"curves", curves_of(scores)},
               {"roofs", roofs_of(device)},
               {"failures", results.failures},
               {"runs", results.runs.json()},
               {"attempt_count", results.attempts.size()},
               {"tasks", Json::array()},
               {"attempts", Json::array()}};
  for (const auto& [key, standing] : results.tasks) json["tasks"].push_back(task_json(standing, facts));
  for (const int64_t number : std::span(results.attempts).last(std::min(most, results.attempts.size()))) {
    json["attempts"].push_back(attempt_json(session.archive(), number));
  }
  return json;
}

/// With no `<` in it, no text can end the element that holds the data.
std::string page_with(const Json& data) {
  std::string escaped;
  for (const char c : json_line(data)) c == '<' ? escaped += "\\u003c" : escaped += c;
  constexpr std::string_view kPlace = "\"DATA\"";
  std::string page(kReportPage);
  return page.replace(page.find(kPlace), kPlace.size(), escaped);
}

}  // namespace

int run_report(const Settings& settings) {
  check_output_file(settings.output, {});
  DataSession session(settings);
  const std::vector<std::string>& authors = settings.data.authors;
  std::map<std::string, DeviceResults> devices;
  size_t attempts = 0;
  for (const int64_t number : session.archive().attempt_numbers()) {
    const Record record = read_record(session.archive(), number);
    if (record.is_private() || !is_chosen(settings.only, settings.skip, label_of(record))) continue;
    if (!authors.empty() && std::count(authors.begin(), authors.end(), record.author) == 0) continue;
    const std::string gpu = record.accelerator();
    enter(devices[gpu.empty() ? "No GPU" : gpu], record);
    ++attempts;
  }
  Json data = Json::array();
  for (const auto& [device, results] : devices) {
    data.push_back(device_json(session, device, results, settings.data.most_attempts));
  }
  std::stable_partition(data.begin(), data.end(), [](const Json& device) { return !device.at("curves").empty(); });
  write_file(settings.output, page_with(data));
  settings.json ? print_json({{"output", settings.output}, {"attempts", attempts}})
                : print(fmt::format("Wrote {}, on {}.\n", settings.output, counted(attempts, "attempt")));
  return kExitPass;
}

}  // namespace kw
