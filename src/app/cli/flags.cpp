#include "app/cli/flags.h"

#include <fmt/core.h>

#include <cstdlib>

#include "base/error.h"

namespace kw {

CLI::Validator between(double least, double most) {
  const auto check = [=](const std::string& text) {
    const double value = std::strtod(text.c_str(), nullptr);
    return value >= least && value <= most ? "" : fmt::format("expected a number from {:g} to {:g}", least, most);
  };
  return {check, ""};
}

CLI::Option* add_text(CLI::App& command, const std::string& flag, const std::string& type, const std::string& help,
                      const std::function<void(const std::string&)>& take) {
  return command.add_option_function<std::string>(flag, take, help)->type_name(type);
}

void add_pairs(CLI::App& command, const std::string& flag, std::map<std::string, std::string>& pairs,
               const std::string& help) {
  const auto take = [flag, &pairs](const std::vector<std::string>& words) {
    for (const std::string& word : words) {
      const size_t equals = word.find('=');
      if (equals == 0 || equals == std::string::npos) {
        throw UserError(fmt::format("{} {}: expected NAME=VALUE", flag, word));
      }
      pairs[word.substr(0, equals)] = word.substr(equals + 1);
    }
  };
  command.add_option_function<std::vector<std::string>>(flag, take, help + "; may be repeated")
      ->type_name("NAME=VALUE")
      ->allow_extra_args(false);
}

CLI::App& add_command(CLI::App& app, const std::string& name, const std::string& help, Settings& settings) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_flag("--json", settings.json, "Print JSON on standard output");
  command.add_flag("--no-gpu", settings.no_gpu, "Behave as if this machine had no GPU");
  return command;
}

void add_chip_option(CLI::App& command, Settings& settings) {
  add_text(command, "--chip", "CHIP", "The chip to work for, which need not be present: h100, a100, 910b1, ...",
           [&](const std::string& name) { settings.request.options.chip = chip_named(name).name; });
}

void add_task_options(CLI::App& command, Settings& settings) {
  add_pairs(command, "--set", settings.request.task.overrides, "Override one of the task's constants");
  command.add_option("--entry-point", settings.request.task.entry_point, "The task's class, if it is not Model")
      ->type_name("CLASS");
  command
      .add_option("--allow-read", settings.allow_read,
                  "A package, folder or checkpoint that the task may import or open")
      ->type_name("PATH")
      ->allow_extra_args(false);
  command.add_flag("--eval", settings.request.task.is_eval,
                   "Put the model in eval mode: running statistics, no dropout");
  command.add_flag("--train", settings.request.task.is_training,
                   "Take the backward pass too: its gradients are judged, and both passes timed");
  add_text(command, "--precision", "P", "fp32 (the task as written), or tf32, bf16 or fp16 to lower both sides",
           [&](const std::string& name) { settings.request.task.precision = precision_named(name); });
  add_chip_option(command, settings);
  command
      .add_option("--timeout", settings.request.options.judge.timeout_s, "The longest that a task or candidate may run")
      ->type_name("SECONDS")
      ->check(between(0.001, kMostSeconds))
      ->capture_default_str();
}

void add_target_option(CLI::App& command, Settings& settings) {
  add_text(
      command, "--target", "T", "The kernels' language: triton, cuda, pallas or ascend; by default the fastest",
      [&](const std::string& name) { settings.choices.target = settings.request.options.target = target_named(name); });
}

void add_compiler_options(CLI::App& command, Settings& settings) {
  add_target_option(command, settings);
  command.add_flag("--explain", settings.request.explain, "Say what was fused, what was not, and why");
  CaptureOptions& capture = settings.request.options.capture;
  command.add_flag_callback(
      "--dynamic", [&] { capture.dynamic_axes.emplace_back("auto"); }, "Serve any batch size and sequence length");
  command
      .add_option_function<std::vector<std::string>>(
          "--dynamic-axes",
          [&](const std::vector<std::string>& axes) {
            capture.dynamic_axes.insert(capture.dynamic_axes.end(), axes.begin(), axes.end());
          },
          "Serve any size along these axes of forward's arguments, as in x:0,x:2")
      ->type_name("LIST")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_flag_callback(
      "--freeze", [&] { capture.is_frozen = settings.request.task.is_eval = true; },
      "As --eval, and fold batch norms and pack weights once");
}

void add_judge_options(CLI::App& command, Settings& settings) {
  JudgeOptions& judge = settings.request.options.judge;
  add_text(command, "--rules", "R", "strict (the default), kernelbench or kernelgym",
           [&](const std::string& name) { judge.rules = rules_named(name); });
  command.add_flag("--profile", judge.profile, "Report each kernel's time, registers, spills and listings");
  command.add_option("--timing", judge.timing_s, "The longest that timing goes on to narrow its interval")
      ->type_name("SECONDS")
      ->check(between(0, kMostSeconds))
      ->capture_default_str();
  command.add_option_function<uint64_t>(
      "--seed", [&](uint64_t seed) { judge.seed = seed; }, "Draw the inputs from this seed, not from a new one");
}

void add_candidate_options(CLI::App& command, Settings& settings) {
  command.add_flag("--allow-library", settings.request.options.judge.allow_library,
                   "Pass a right candidate that has no kernel of its own");
  command.add_option("--author", settings.request.author, "Who wrote the candidate, for the archive")
      ->type_name("NAME");
}

void add_tuner_options(CLI::App& command, Settings& settings, double budget_s) {
  TuningLimits& limits = settings.request.options.limits;
  command.add_option("--budget", limits.budget_s, "Start no more of a task's trials after this long")
      ->type_name("SECONDS")
      ->check(between(0, kMostSeconds))
      ->default_str(fmt::format("{:g}", budget_s));
  command.add_option("--schedules", limits.schedules, "Try at most this many schedules of each step")
      ->type_name("N")
      ->check(between(1, 1000))
      ->capture_default_str();
  command.add_option("--cache", settings.cache_path, "The tuning cache; by default in the state folder")
      ->type_name("FILE");
  command.add_flag("--tune-in-interpreter", settings.request.options.tune_in_interpreter)->group("");
}

void add_fleet_options(CLI::App& command, Settings& settings) {
  add_optional_number(command, "-j,--jobs", "N", settings.jobs, 1, 256,
                      "Jobs in progress at once for each GPU; by default as the cores allow");
  command.add_option("--ray", settings.ray_address, "Do the work on this Ray cluster")->type_name("ADDRESS");
}

void add_model_options(CLI::App& command, ModelSettings& model) {
  CLI::Option* url =
      command.add_option("--llm", model.endpoint.url, "An OpenAI-compatible endpoint, as in https://host/v1")
          ->type_name("URL");
  CLI::Option* name =
      command.add_option("--model", model.endpoint.model, "The model that writes kernels")->type_name("NAME");
  url->needs(name)->group("Language model");
  std::vector<CLI::Option*> options{
      name,
      command.add_option("--key-variable", model.key_variable, "The environment variable with the key")
          ->type_name("NAME")
          ->capture_default_str(),
      command.add_option("--prompt", model.prompt_path, "Replaces the built-in prompt")->type_name("FILE"),
      add_number(command, "--samples", model.limits.samples, 1, 256, "Independent conversations"),
      add_number(command, "--turns", model.limits.turns, 1, 100, "Replies in each"),
      add_number(command, "--examples", model.examples, 0, 20, "Kernels from the corpus to send in the prompt"),
      add_number(command, "--patience", model.endpoint.patience_s, 0, kMostSeconds,
                 "Seconds to ride out a rate limit or an outage"),
      add_number(command, "--token-budget", model.limits.token_budget, 1, 1e12,
                 "Tokens for one task, prompts included"),
      add_number(command, "--reply-tokens", model.limits.reply_tokens, 1, 1e7, "Tokens for one reply"),
      add_number(command, "--feedback-bytes", model.limits.feedback_bytes, 1, 1e6, "Of a verdict in the next prompt"),
      command
          .add_option_function<double>(
              "--temperature", [&](double value) { model.endpoint.temperature = value; }, "By default the endpoint's")
          ->check(between(0, 2))};
  if (command.get_name() != "repair") {
    options.push_back(
        command.add_flag("--from-scratch", model.from_scratch, "Leave the compiler out, to measure the model"));
  }
  for (CLI::Option* option : options) option->needs(url)->group("Language model");
}

void add_selection(CLI::App& command, Settings& settings) {
  add_list(command, "--only", settings.only, "Tasks to take: numbers, ranges, words or globs, as in level2/1-20,conv");
  add_list(command, "--skip", settings.skip, "Tasks to leave out, given likewise");
}

void add_output(CLI::App& command, Settings& settings, const std::string& type, const std::string& help,
                const std::string& fallback) {
  add_text(command, "-o,--output", type, help, [&](const std::string& path) {
    if (path.empty()) throw UserError("-o needs a name");
    settings.output = path;
  })->default_str(fallback);
}

}  // namespace kw
