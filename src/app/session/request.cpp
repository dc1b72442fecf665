#include "app/session/request.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "app/fields.h"
#include "base/error.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kActions{"judge", "optimize", "repair", "compile"};
constexpr double kMostSeconds = 1e6;
constexpr size_t kLongestName = 4096;

Task task_from(const Fields& fields) {
  Task task{.source = {fields.text("task_name", "task.py", 1, kLongestName), fields.text("task", std::nullopt)},
            .entry_point = fields.text("entry_point", "", 0, kLongestName),
            .precision = precision_named(fields.text("precision", "fp32", 0, kLongestName)),
            .is_eval = fields.flag("eval"),
            .is_training = fields.flag("train")};
  if (const Json* overrides = fields.find("overrides")) {
    const Fields literals(*overrides);
    for (const auto& item : overrides->items()) task.overrides[item.key()] = literals.text(item.key(), std::nullopt);
  }
  return task;
}

JudgeOptions judge_options_from(const Fields& fields) {
  JudgeOptions options;
  options.rules = rules_named(fields.text("rules", "strict", 0, kLongestName));
  options.timeout_s = fields.number("timeout", options.timeout_s, 0.001, kMostSeconds);
  options.timing_s = fields.number("timing", options.timing_s, 0, kMostSeconds);
  options.allow_library = fields.flag("allow_library");
  options.profile = fields.flag("profile");
  if (const Json* seed = fields.find("seed")) {
    if (!seed->is_number_unsigned()) throw UserError("seed must be a whole number, 0 or more");
    options.seed = seed->get<uint64_t>();
  }
  options.peers = peers_named(fields.text("peers", "none", 0, kLongestName));
  return options;
}

std::string prompt_from(const Fields& fields) {
  const Json* messages = fields.find("prompt");
  if (messages == nullptr) return "";
  const auto is_message = [](const Json& it) {
    return it.is_object() && it.value("role", Json()).is_string() && it.value("content", Json()).is_string();
  };
  if (!messages->is_array() || !std::all_of(messages->begin(), messages->end(), is_message)) {
    throw UserError("prompt must be a list of messages, each with a role and a content that are strings");
  }
  return json_line(*messages);
}

Rollout rollout_from(const Fields& fields) {
  const auto label = [&](const char* name) {
    const Json* value = fields.find(name);
    return value != nullptr && value->is_number_integer() ? value->dump() : fields.text(name, "", 0, kLongestName);
  };
  return {.task_id = label("task_id"),
          .run = label("run"),
          .step = fields.whole("step", 0),
          .group = label("group"),
          .prompt = prompt_from(fields)};
}

}  // namespace

Json request_json(const Request& request) {
  const JudgeOptions& judge = request.options.judge;
  const Rollout& rollout = request.rollout;
  return {{"action", kActions.at(static_cast<size_t>(request.action))},
          {"task_name", request.task.source.name},
          {"task", request.task.source.text},
          {"entry_point", request.task.entry_point},
          {"overrides", request.task.overrides},
          {"precision", name_of(request.task.precision)},
          {"eval", request.task.is_eval},
          {"train", request.task.is_training},
          {"candidate_name", request.candidate.name},
          {"candidate", request.candidate.text},
          {"rules", name_of(judge.rules)},
          {"timeout", judge.timeout_s},
          {"timing", judge.timing_s},
          {"allow_library", judge.allow_library},
          {"profile", judge.profile},
          {"seed", judge.seed ? Json(*judge.seed) : Json()},
          {"peers", name_of(judge.peers)},
          {"chip", request.options.chip},
          {"target", name_of(request.options.target)},
          {"dynamic_axes", request.options.capture.dynamic_axes},
          {"freeze", request.options.capture.is_frozen},
          {"repeatable", request.options.is_repeatable},
          {"lean", request.options.capture.is_lean},
          {"budget", request.options.limits.budget_s},
          {"schedules", request.options.limits.schedules},
          {"explain", request.explain},
          {"report_strict", request.reports_strict},
          {"cache", request.uses_cache},
          {"weights", request.weights ? weights_json(*request.weights) : Json()},
          {"archive", request.is_archived},
          {"task_id", rollout.task_id},
          {"run", rollout.run},
          {"step", rollout.step ? Json(*rollout.step) : Json()},
          {"group", rollout.group},
          {"prompt", rollout.prompt.empty() ? Json() : Json::parse(rollout.prompt)},
          {"author", request.author},
          {"parent", request.parent ? Json(*request.parent) : Json()}};
}

Request request_from(const Json& json) {
  const Fields fields(json);
  Request request{
      .action = static_cast<Action>(fields.choice("action", 0, {kActions[0], kActions[1], kActions[2], kActions[3]})),
      .task = task_from(fields),
      .explain = fields.flag("explain"),
      .reports_strict = fields.flag("report_strict"),
      .uses_cache = fields.flag("cache"),
      .is_archived = fields.flag("archive", true),
      .rollout = rollout_from(fields),
      .author = fields.text("author", "unknown", 0, kLongestName),
      .parent = fields.whole("parent", 1)};
  if (request.action == Action::judge || request.action == Action::repair) {
    request.candidate = {fields.text("candidate_name", "candidate.py", 1, kLongestName),
                         fields.text("candidate", std::nullopt)};
  }
  if (const Json* weights = fields.find("weights")) request.weights = weights_from(*weights, {});
  OptimizeOptions& options = request.options;
  options.judge = judge_options_from(fields);
  options.chip = fields.text("chip", "", 0, kLongestName);
  if (!options.chip.empty()) chip_named(options.chip);
  options.target = target_named(fields.text("target", "fastest", 0, kLongestName));
  if (!options.chip.empty()) check_runs_on(options.target, chip_named(options.chip));
  options.is_repeatable = fields.flag("repeatable");
  options.capture.is_lean = fields.flag("lean");
  options.capture.is_frozen = fields.flag("freeze");
  if (const Json* axes = fields.find("dynamic_axes")) {
    if (!axes->is_array() || !std::all_of(axes->begin(), axes->end(), [](const Json& it) { return it.is_string(); }))
      throw UserError("dynamic_axes must be a list of strings");
    axes->get_to(options.capture.dynamic_axes);
  }
  options.limits.budget_s = fields.number("budget", options.limits.budget_s, 0, kMostSeconds);
  options.limits.schedules = static_cast<int>(fields.number("schedules", options.limits.schedules, 1, 1000));
  return request;
}

std::set<std::string> request_fields() {
  std::set<std::string> names;
  const Json json = request_json({});
  for (const auto& item : json.items()) names.insert(item.key());
  return names;
}

}  // namespace kw
