#include "app/report/runs.h"

#include <fmt/core.h>

#include <algorithm>

#include "app/bench/scores.h"
#include "data/json_view.h"
#include "data/tasks/task_facts.h"

namespace kw {

using Json = nlohmann::ordered_json;

std::string failure_kind(const Record& record) {
  const std::string kind = text_at(record.verdict, "diagnosis.0.kind");
  return kind.empty() ? record.status : fmt::format("{}: {}", record.status, kind);
}

void Runs::enter(const Record& record) {
  const Rollout& rollout = record.rollout;
  if (rollout.run.empty() && !rollout.step) return;
  Step& step = runs_[rollout.run.empty() ? record.author : rollout.run][rollout.step.value_or(0)];
  const auto parent = step.first_attempts.find(record.parent.value_or(0));
  const int64_t first = parent == step.first_attempts.end() ? record.number : parent->second;
  step.first_attempts[record.number] = first;
  if (record.status != "pass") ++step.failures[failure_kind(record)];
  if (record.is_blameless()) return;
  step.groups[rollout.group + FactBook::key_of(record.task)][first] |= record.earned_pass();
  if (const std::optional<double> reward = number_at(record.verdict, "reward")) {
    step.rewards += *reward;
    ++step.rewarded;
  }
}

Json Runs::json_of(const Step& step) {
  int samples = 0;
  std::map<int, std::pair<double, int>> chances;  // for each k: their sum, and the groups that have k samples
  for (const auto& [name, group] : step.groups) {
    const auto size = static_cast<int>(group.size());
    const auto passing =
        static_cast<int>(std::count_if(group.begin(), group.end(), [](auto& it) { return it.second; }));
    samples += size;
    for (int k = 1; k <= size; k *= 2)
      chances[k] = {chances[k].first + pass_at(k, size, passing), chances[k].second + 1};
  }
  Json pass = Json::object();
  for (const auto& [k, chance] : chances) pass[std::to_string(k)] = chance.first / chance.second;
  return {{"samples", samples},
          {"attempts", step.first_attempts.size()},
          {"pass_at", pass},
          {"reward", step.rewarded > 0 ? Json(step.rewards / static_cast<double>(step.rewarded)) : Json()},
          {"failures", step.failures}};
}

Json Runs::json() const {
  Json runs = Json::array();
  for (const auto& [name, steps] : runs_) {
    Json listed = Json::array();
    for (const auto& [number, step] : steps) {
      listed.push_back(json_of(step));
      listed.back()["step"] = number;
    }
    runs.push_back({{"name", name}, {"steps", listed}});
  }
  return runs;
}

}  // namespace kw
