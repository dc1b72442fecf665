#include "app/serve/kernelgym.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <nlohmann/json.hpp>

#include "app/fields.h"
#include "app/session/reward.h"
#include "base/error.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

double number_or(const Json& value, double fallback) { return value.is_number() ? value.get<double>() : fallback; }

Json error_code(const Json& verdict) {
  const std::string status = verdict.at("status");
  if (status == "compile_error" && !loaded(verdict)) {
    const Json& found = verdict.at("diagnosis");
    const bool lacks_class = !found.empty() && (found[0].at("kind") == "no_class" || found[0].at("kind") == "no_code");
    return lacks_class ? "VALIDATION_ERROR" : "COMPILATION_ERROR";
  }
  static const std::map<std::string, std::string> codes{
      {"wrong", "CORRECTNESS_ERROR"}, {"compile_error", "RUNTIME_ERROR"}, {"runtime_error", "RUNTIME_ERROR"},
      {"timeout", "TIMEOUT_ERROR"},   {"crash", "RUNTIME_ERROR"},         {"bad_task", "TASK_ERROR"},
      {"unsupported", "SYSTEM_ERROR"}};
  return codes.contains(status) ? Json(codes.at(status)) : Json();
}

std::string feedback(const Json& verdict) {
  constexpr size_t kMostCauses = 3;
  std::string text = fmt::format("{:.600}", verdict.value("message", ""));
  const Json& causes = verdict.at("diagnosis");
  for (size_t i = 0; i < std::min(causes.size(), kMostCauses); ++i) {
    const Json& cause = causes[i];
    if (cause.value("code", Json()).is_string() && cause.at("line").is_number()) {
      text += fmt::format("\nLine {}: {:.200}", cause.at("line").dump(), cause.value("code", ""));
    }
    text += fmt::format("\nCause: {:.400}\nFix: {:.300}", cause.value("cause", ""), cause.value("fix", ""));
    const std::string evidence = fmt::format("{:.300}", cause.value("evidence", ""));
    if (text.find(evidence) == std::string::npos) text += "\nEvidence: " + evidence;
  }
  return text;
}

Json metadata(const Json& verdict) {
  int64_t own = 0;
  int64_t all = 0;
  double all_us = 0;
  for (const Json& kernel : verdict.at("kernels")) {
    const int64_t launches = kernel.at("launches");
    all += launches;
    own += kernel.at("own") == true ? launches : 0;
    all_us += 1e3 * number_or(kernel.at("ms"), 0);
  }
  Json found = {{"num_custom_kernels", own},
                {"num_total_kernels", all},
                {"custom_kernel_cuda_time_in_profiling_us", all_us * number_or(verdict.at("coverage"), 0)},
                {"total_kernel_run_time_in_profiling_us", all_us},
                {"device", verdict.at("device")},
                {"verdict", verdict.at("status")},
                {"strict_passed", verdict.value("strict_passed", false)},
                {"diagnosis", verdict.at("diagnosis")}};
  if (verdict.at("peers").contains("compile")) found["reference_backend_compiled"] = true;
  if (verdict.at("status") == "bad_task") found["fault"] = "task";
  if (verdict.at("status") == "unsupported") found["fault"] = "machine";
  if (verdict.at("status") == "decoy" || (verdict.at("status") == "pass" && !verdict.at("diagnosis").empty())) {
    found["advice"] = feedback(verdict);
  }
  return found;
}

/// KernelGYM knows these names in any case, and takes every other for eager PyTorch.
bool names_compile(std::string backend) {
  for (char& c : backend) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return backend == "compile" || backend == "torch_compile" || backend == "torch-compile";
}

}  // namespace

Request gym_request(const Json& body, Rules rules) {
  constexpr size_t kShortestCode = 10;
  constexpr size_t kLongestCode = 100'000;
  const Fields fields(body);
  Request request{.task = {{"reference.py", fields.text("reference_code", std::nullopt, kShortestCode, kLongestCode)},
                           fields.text("entry_point", "Model", 1, 200)},
                  .candidate = {"kernel.py", fields.text("kernel_code", std::nullopt, kShortestCode, kLongestCode)},
                  .reports_strict = true,
                  .author = "server"};
  JudgeOptions& options = request.options.judge;
  options.rules = rules;
  options.timeout_s = fields.number("timeout", 300, 10, 3600);
  if (names_compile(fields.text("reference_backend", ""))) options.peers = {Peer::compile};
  request.rollout.task_id = fields.text("uuid", "", 0, 1000);
  for (const char* name : {"workflow", "toolkit", "backend_adapter"}) fields.choice(name, 0, {"kernelbench"});
  // The judge finds the language and picks its own trials; these are only held to KernelGYM's schema.
  fields.choice("backend", 0, {"triton", "cuda"});
  fields.number("num_correct_trials", 5, 1, 20);
  fields.number("num_perf_trials", 100, 1, 1000);
  fields.number("num_warmup", 3, 0, 100);
  return request;
}

Json gym_workflow_job(const Json& body) {
  const Fields fields(body);
  const Json* payload = fields.find("payload");
  if (payload == nullptr || !payload->is_object()) throw UserError("payload must be an object");
  Json job = *payload;
  for (const char* name : {"workflow", "task_id", "force_refresh"}) {
    if (const Json* value = fields.find(name)) job[name] = *value;
  }
  return job;
}

Json gym_workflow_result(const Job& job) {
  Json result = gym_result(job);
  Json reply;
  for (const char* name : {"task_id", "status", "error_message", "error_code", "submitted_at", "completed_at"}) {
    reply[name] = result.value(name, Json());
  }
  result.erase("status");
  reply["result"] = job.state == JobState::done ? result : Json();
  return reply;
}

Json gym_batch_result(const std::string& id, const std::vector<Job>& jobs) {
  Json results = Json::array();
  std::map<std::string, size_t> counts;
  for (const Job& job : jobs) ++counts[results.emplace_back(gym_result(job)).at("status")];
  return {{"batch_id", id},
          {"total_tasks", jobs.size()},
          {"completed_tasks", counts["completed"]},
          {"failed_tasks", counts["failed"] + counts["cancelled"]},
          {"results", results},
          {"batch_status", counts["pending"] + counts["processing"] == 0 ? "completed" : "processing"}};
}

Json gym_result(const Job& job) {
  constexpr std::array kStates{"pending", "processing", "completed", "cancelled"};
  Json result = {{"task_id", job.id}, {"status", kStates.at(static_cast<size_t>(job.state))}};
  if (job.state == JobState::done) {
    const Json verdict = Json::parse(job.result);
    const bool passes = verdict.at("status") == "pass";
    const bool decoy = verdict.at("status") == "decoy";
    const Json& peers = verdict.at("peers");
    const bool against_compile = peers.contains("compile");
    const double reference_ms = number_or(against_compile ? peers["compile"].at("ms") : verdict.at("reference_ms"), -1);
    const double kernel_ms = number_or(verdict.at("candidate_ms"), -1);
    const double speedup = against_compile ? reference_ms / kernel_ms : number_or(verdict.at("speedup"), 0);
    result.update({{"status", loaded(verdict) ? "completed" : "failed"},
                   {"compiled", loaded(verdict)},
                   {"correctness", passes || decoy},
                   {"decoy_kernel", decoy},
                   {"reference_runtime", reference_ms},
                   {"kernel_runtime", kernel_ms},
                   {"speedup", passes ? speedup : 0.0},
                   {"metadata", metadata(verdict)},
                   {"error_message", passes || decoy ? Json() : Json(feedback(verdict))},
                   {"error_code", error_code(verdict)},
                   {"processing_time", verdict.value("wall_seconds", 0.0)}});
  }
  if (job.state == JobState::cancelled)
    result.update({{"error_message", "Task cancelled"}, {"error_code", "SYSTEM_ERROR"}});
  result["submitted_at"] = job.submitted_at;
  result["completed_at"] = job.completed_at.empty() ? Json() : Json(job.completed_at);
  return result;
}

}  // namespace kw
