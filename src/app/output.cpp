#include "app/output.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/wall_clock.h"
#include "store/json_lines.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

void write_now(std::FILE* stream, std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

Json number_or_null(const std::optional<double>& value) { return value ? Json(*value) : Json(); }

}  // namespace

void print(std::string_view text) { write_now(stdout, text); }

void print_json(const Json& value) { print(json_line(value) + "\n"); }

void print_progress(std::string_view line) {
  static const WallClock clock;
  write_now(stderr, fmt::format("[{:6.1f} s] {}\n", clock.seconds(), printable(std::string(line))));
}

std::string printable(std::string text) {
  std::erase_if(text, [](unsigned char c) { return c < ' ' && c != '\n' && c != '\t'; });
  return text;
}

void print_failure(const std::string& message, bool json) {
  if (json) print_json({{"message", message}});
  write_now(stderr, fmt::format("kernelwright: {}\n", message));
}

Json verdict_json(const Verdict& verdict) { return Json(nlohmann::json(verdict)); }

Json machine_json(const Machine& machine) {
  const auto text = [](const std::string& value) { return value.empty() ? Json() : Json(value); };
  return {{"gpu", text(machine.gpu)},
          {"npu", text(machine.npu)},
          {"triton_ascend", text(machine.triton_ascend)},
          {"driver", text(machine.driver)},
          {"cuda", text(machine.cuda)},
          {"python", machine.python},
          {"torch", machine.torch},
          {"triton", machine.triton},
          {"jax", text(machine.jax)},
          {"kernelwright", KERNELWRIGHT_VERSION}};
}

Json plan_json(const Compilation& compilation, bool explain) {
  Json plan = {{"decisions", Json::array()}, {"steps", Json::array()}, {"library_calls", compilation.library_calls}};
  for (const Decision& decision : compilation.decisions) {
    plan["decisions"].push_back({{"name", decision.name}, {"chosen", decision.chosen}, {"options", decision.options}});
  }
  for (const Step& step : compilation.steps) {
    plan["steps"].push_back({{"name", step.name}, {"schedule", step.chosen}});
  }
  for (const std::string& name : compilation.own_calls) plan["steps"].push_back({{"name", name}, {"schedule", "cuda"}});
  if (explain) plan["explanation"] = compilation.explanation;
  return plan;
}

Json optimized_json(const Optimized& optimized, bool explain) {
  Json json = verdict_json(optimized.verdict);
  json["plan"] = optimized.compilation ? plan_json(*optimized.compilation, explain) : Json();
  json["contraction_precisions"] = optimized.precisions;
  json["untuned_ms"] = nullptr;
  json["variants"] = Json::array();
  json["rejected"] = Json::array();
  for (const Variant& variant : optimized.variants) {
    if (variant.untuned_ms) json["untuned_ms"] = *variant.untuned_ms;
    json["variants"].push_back({{"plan", describe_decisions(variant.compilation)},
                                {"ms", number_or_null(variant.reading.ms)},
                                {"step_ms", variant.reading.step_ms},
                                {"error", variant.reading.ms ? Json() : Json(variant.reading.error)}});
  }
  const auto is_own = [](const Variant& it) { return !left_to_library(it.compilation); };
  const auto is_own_and_ran = [&](const Variant& it) { return is_own(it) && it.reading.ms; };
  json["all_plans_failed"] =
      std::ranges::any_of(optimized.variants, is_own) && std::ranges::none_of(optimized.variants, is_own_and_ran);
  for (const Rejection& rejection : optimized.rejections) {
    json["rejected"].push_back(
        {{"plan", describe_decisions(rejection.compilation)}, {"verdict", verdict_json(rejection.verdict)}});
  }
  json["warnings"] = optimized.warnings;
  json["graph_to_source_ms"] = number_or_null(optimized.graph_to_source_ms);
  json["phase_seconds"] = optimized.seconds;
  return json;
}

}  // namespace kw
