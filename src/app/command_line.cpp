#include "app/command_line.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>

#include "app/commands.h"
#include "app/output.h"
#include "base/error.h"

namespace kw {

namespace {

/// Under `bench` a task's budget also runs while it waits for cores and the GPU.
constexpr double kBenchBudgetS = 120;
constexpr const char* kDefaultFile = "model_new.py";
constexpr const char* kDefaultRepair = "repaired.py";
constexpr const char* kDefaultFolder = "bench-results";

/// Accepts a finite number from `least` to `most`.
CLI::Validator between(double least, double most) {
  const auto check = [=](const std::string& text) {
    const double value = std::strtod(text.c_str(), nullptr);
    return value >= least && value <= most ? "" : fmt::format("expected a number from {:g} to {:g}", least, most);
  };
  return {check, ""};
}

constexpr double kMostSeconds = 1e6;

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

template <typename T>
CLI::Option* add_number(CLI::App& command, const std::string& flag, T& value, double least, double most,
                        const std::string& help) {
  return command.add_option(flag, value, help)->type_name("N")->check(between(least, most))->capture_default_str();
}

void add_fleet_options(CLI::App& command, Settings& settings) {
  command
      .add_option_function<int>(
          "-j,--jobs", [&](int jobs) { settings.jobs = jobs; },
          "Jobs in progress at once for each GPU; by default as the cores allow")
      ->type_name("N")
      ->check(between(1, 256));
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
      add_number(command, "--examples", model.examples, 0, 20, "Kernels from the corpus in the prompt"),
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

void add_serve_options(CLI::App& command, Settings& settings) {
  ServeSettings& serve = settings.serve;
  JudgeOptions& judge = settings.request.options.judge;
  command.add_option("--host", serve.host, "Any but loopback needs a token in KERNELWRIGHT_TOKEN")
      ->type_name("ADDRESS")
      ->capture_default_str();
  add_number(command, "--port", serve.port, 0, 65535, "0 takes any free one");
  command.add_flag("--no-token", serve.no_token, "Serve without a token, for clients that cannot send one");
  add_fleet_options(command, settings);
  add_text(command, "--rules", "R", "For KernelGYM's routes: kernelgym (the default), kernelbench or strict",
           [&](const std::string& name) { judge.rules = rules_named(name); });
  add_chip_option(command, settings);
  add_number(command, "--timing", judge.timing_s, 0, 10, "Seconds that timing may go on to narrow its interval");
  add_number(command, "--wait", serve.wait_s, 0, 3600, "Seconds that a submission waits for its result");
  command.add_option("--queue", serve.queue_path, "The file of jobs; by default in the state folder")
      ->type_name("FILE");
  add_number(command, "--capacity", serve.capacity, 1, 1e12, "Waiting jobs, past which the answer is 429");
  add_number(command, "--keep-days", serve.keep_days, 1, 1e5, "That a result can be fetched for");
  add_number(command, "--correct-weight", serve.weights.correct, 0, 1e6, "Of the reward under /v1");
  add_number(command, "--speed-weight", serve.weights.speed, 0, 1e6, "Likewise");
  add_number(command, "--coverage-weight", serve.weights.coverage, 0, 1e6, "Likewise");
  add_number(command, "--speedup-clip", serve.weights.clip, 0, 1e6, "The most speedup that earns reward");
}

template <typename T>
CLI::Option* add_list(CLI::App& command, const std::string& flag, std::vector<T>& values, const std::string& help) {
  return command.add_option(flag, values, help)->type_name("LIST")->delimiter(',')->allow_extra_args(false);
}

void add_selection(CLI::App& command, Settings& settings) {
  add_list(command, "--only", settings.only, "Tasks to take: numbers, ranges, words or globs, as in level2/1-20,conv");
  add_list(command, "--skip", settings.skip, "Tasks to leave out, given likewise");
}

void add_bench_options(CLI::App& command, Settings& settings) {
  JudgeOptions& judge = settings.request.options.judge;
  command.add_option("--candidates", settings.candidate_path, "Judge this folder's files, named as the tasks are")
      ->type_name("DIR");
  add_selection(command, settings);
  add_fleet_options(command, settings);
  command
      .add_option_function<double>(
          "--time-limit", [&](double seconds) { settings.time_limit_s = seconds; },
          "Stop after this long and summarise what is done; 0 only summarises")
      ->type_name("SECONDS")
      ->check(between(0, kMostSeconds));
  command.add_option("--redo", settings.redo, "Run again tasks that an earlier run finished")
      ->check(CLI::IsMember({"failed", "all"}));
  add_text(command, "--peers", "WHICH",
           "Beside eager: none; compile (the default); graphs, which adds its reduce-overhead mode; cudnn, which adds "
           "cudnn.benchmark; or all",
           [&](const std::string& which) { judge.peers = peers_named(which); });
  add_candidate_options(command, settings);
  command.add_flag("-v,--verbose", settings.verbose, "Show each task's phases and plans");
}

void add_output(CLI::App& command, Settings& settings, const std::string& type, const std::string& help,
                const std::string& fallback) {
  add_text(command, "-o,--output", type, help, [&](const std::string& path) {
    if (path.empty()) throw UserError("-o needs a name");
    settings.output = path;
  })->default_str(fallback);
}

void add_export_options(CLI::App& command, Settings& settings) {
  ExportOptions& options = settings.data.exporting;
  add_text(command, "FORMAT", "", "kernelbook, chat, verl, archive, repair or corpus", [&](const std::string& name) {
    options.format = format_named(name);
  })->required();
  add_output(command, settings, "FILE", "A .parquet or .jsonl file, or a folder for the Hugging Face hub", "");
  command.get_option("-o")->required();
  std::vector<std::string> statuses;
  for (int i = 0; i <= static_cast<int>(Status::unsupported); ++i)
    statuses.emplace_back(name_of(static_cast<Status>(i)));
  add_list(command, "--status", options.statuses, "Only rows to which the judge gave one of these")
      ->check(CLI::IsMember(statuses).description(""));
  add_text(command, "--target", "T", "Only kernels in this language; for verl, the edition: triton or ascend",
           [&](const std::string& name) { options.target = target_named(name); });
  command
      .add_option_function<double>(
          "--min-speedup", [&](double least) { options.least_speedup = least; }, "Only kernels timed at this or more")
      ->type_name("X")
      ->check(between(0, 1e6));
  add_list(command, "--level", options.levels, "Only tasks of these levels");
  command
      .add_option("--exclude", settings.data.exclude,
                  "Leave out the graphs of these tasks, at any size; may be repeated")
      ->type_name("TASKS")
      ->allow_extra_args(false);
  add_number(command, "--test-share", options.test_share, 0, 1, "Of the graphs, for a split named test");
  add_list(command, "--from", options.from, "own, imports, or imported files' names; by default all");
  command.add_flag("--verified", options.only_verified, "Of imported rows, only those that verify found sound");
  command.add_flag("--dedupe", options.dedupes_imports, "Remove duplicate graphs from imported rows too");
  command.add_flag("--conversations", options.conversations, "For chat: with the attempts and feedback before a pass");
}

using Runners = std::map<const CLI::App*, int (*)(const Settings&)>;

/// `dataset`, `corpus` and `report`.
Runners add_data_commands(CLI::App& app, Settings& settings) {
  DataSettings& data = settings.data;
  Runners runners;
  const auto add = [&](CLI::App& group, const std::string& name, const std::string& help, auto run,
                       const std::string& output = "", double timeout_s = 60) -> CLI::App& {
    CLI::App& command = add_command(group, name, help, settings);
    runners[&command] = run;
    command.preparse_callback([&settings, output, timeout_s](size_t /*arguments*/) {
      settings.jobs.reset();
      settings.output = output;
      settings.request.options.judge.timeout_s = timeout_s;
    });
    if (name == "import" || name == "search") return command;
    command
        .add_option_function<int>(
            "-j,--jobs", [&settings](int jobs) { settings.jobs = jobs; }, "Jobs at once; by default as the cores allow")
        ->type_name("N")
        ->check(between(1, 256));
    if (name == "verify") return command;
    add_number(command, "--timeout", settings.request.options.judge.timeout_s, 0.001, kMostSeconds,
               "Seconds that one task or candidate may take")
        ->default_str(fmt::format("{:g}", timeout_s));
    return command;
  };
  const double judging_s = JudgeOptions{}.timeout_s;
  const std::string file_help =
      "Parquet or JSON Lines, in the format kernelbook, chat, verl, archive, repair or corpus";

  CLI::App& dataset =
      *app.add_subcommand("dataset", "Import, verify, export and make training data")->require_subcommand(1);
  add(dataset, "import", "Keep a dataset's rows for export", run_dataset_import)
      .add_option("FILE", settings.task_path, file_help)
      ->required()
      ->type_name("");

  CLI::App& verify =
      add(dataset, "verify", "Judge a dataset's rows, and list false labels", run_dataset_verify, "", judging_s);
  verify.add_option("FILE", settings.task_path, file_help)->required()->type_name("");
  add_output(verify, settings, "FILE", "Where to write the sound rows, unchanged", "");
  verify.add_flag("--resume", data.resumes, "Keep what earlier runs found of the same rows");
  verify.add_flag("--allow-library", settings.request.options.judge.allow_library,
                  "Pass a right candidate that has no kernel of its own");
  add_selection(verify, settings);
  add_task_options(verify, settings);
  add_judge_options(verify, settings);

  add_export_options(add(dataset, "export", "Write the archive and imported rows as a dataset", run_dataset_export),
                     settings);

  CLI::App& synth = add(dataset, "synth", "Make new tasks from a seed", run_dataset_synth, "synth-tasks");
  add_output(synth, settings, "DIR", "A folder for task files, or a .parquet or .jsonl file", "synth-tasks");
  add_number(synth, "--count", data.synthesis.count, 1, 1e6, "Tasks to make");
  synth.add_option("--seed", data.synthesis.seed, "The same seed gives the same tasks")
      ->type_name("S")
      ->capture_default_str();
  add_number(synth, "--batch-size", data.synthesis.batch_size, 2, 1 << 16, "Of every task");

  CLI::App& faults = add(dataset, "faults", "Break passing kernels, and keep each failure with its fix",
                         run_dataset_faults, "faults.parquet", judging_s);
  add_output(faults, settings, "FILE", "Where to write the repair rows", "faults.parquet");
  add_chip_option(faults, settings);
  add_list(faults, "--blocks", data.injection.blocks, "Of 32, 64, 128 and 256, for each chip");
  add_list(faults, "--only", data.injection.operations, "Of attention, rope, swiglu and layer_norm");
  add_list(faults, "--kinds", data.injection.kinds, "The faults to inject, as in tail_mask,spill");
  add_number(faults, "--timing", settings.request.options.judge.timing_s, 0, 10, "Seconds that timing may go on");

  CLI::App& corpus =
      *app.add_subcommand("corpus", "Index and search others' kernels and modules")->require_subcommand(1);
  CLI::App& index =
      add(corpus, "add", "Index a source tree's kernels, and try its modules as tasks", run_corpus_add, "", 20);
  index.add_option("DIR", settings.task_path, "A repository, an installed package, or a folder of them")
      ->required()
      ->type_name("");
  add_output(index, settings, "DIR", "Where to write the tasks as files too", "");
  index.add_flag("--kernels-only", data.only_kernels, "Try no module, and so run none of the tree's code");
  index.add_flag("-v,--verbose", settings.verbose, "Say why a module is no task");

  CLI::App& search = add(corpus, "search", "Find kernels by words in their names, paths and code", run_corpus_search);
  search.add_option("WORDS", data.words, "As in: paged attention")->required()->type_name("");
  search.add_option("--language", data.language, "Only these")
      ->check(CLI::IsMember({"triton", "pallas", "cuda", "task"}));
  add_number(search, "--limit", data.most_hits, 1, 1e6, "Results");
  search.add_flag("-v,--verbose", settings.verbose, "Show the code");

  CLI::App& report = add(app, "report", "Write the archive as one HTML page", run_report, "report.html");
  add_output(report, settings, "FILE", "Where to write it", "report.html");
  add_selection(report, settings);
  add_list(report, "--author", data.authors, "Only these authors' attempts");
  add_number(report, "--attempts", data.most_attempts, 0, 1e5, "The latest so many have their code in the page");
  return runners;
}

int parse_and_run(Settings& settings, std::vector<std::string> arguments) {
  CLI::App app("Turns a PyTorch module into one readable file of verified, faster GPU kernels.", "kernelwright");
  app.set_version_flag("--version", "kernelwright " KERNELWRIGHT_VERSION);
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);
  const std::string task_help = "A Python file with Model, get_inputs and get_init_inputs";

  CLI::App& optimize = add_command(app, "optimize", "Compile a task, tune it, judge it and keep the best", settings);
  optimize.add_option("TASK", settings.task_path, task_help)->required()->type_name("");
  add_output(optimize, settings, "FILE", "Where to write the result", kDefaultFile);
  optimize.preparse_callback([&](size_t /*arguments*/) { settings.output = kDefaultFile; });
  add_compiler_options(optimize, settings);
  add_tuner_options(optimize, settings, TuningLimits{}.budget_s);

  CLI::App& compile = add_command(app, "compile", "Emit a task's kernels without tuning or judging them", settings);
  compile.add_option("TASK", settings.task_path, task_help)->required()->type_name("");
  add_output(compile, settings, "FILE", "Where to write the result; by default to standard output", "");
  add_compiler_options(compile, settings);
  add_pairs(compile, "--choose", settings.choices.decisions, "Take one of the decisions that --explain lists");

  CLI::App& judge = add_command(app, "judge", "Check a candidate against a task, and time both", settings);
  judge.add_option("TASK", settings.task_path, task_help)->required()->type_name("");
  judge.add_option("CANDIDATE", settings.candidate_path, "A Python file with ModelNew, or a model's whole reply")
      ->required()
      ->type_name("");
  add_candidate_options(judge, settings);
  judge
      .add_option_function<int64_t>(
          "--parent", [&](int64_t id) { settings.request.parent = id; },
          "The archived attempt that this one follows from")
      ->type_name("ATTEMPT");

  CLI::App& bench = add_command(app, "bench", "Optimize many tasks, or judge candidates, against peers", settings);
  bench.add_option("TASKS", settings.task_path, "A folder of task files, or a dataset in Parquet or JSON Lines")
      ->required()
      ->type_name("");
  add_output(bench, settings, "DIR", "Where results and kernels go, and a run resumes from", kDefaultFolder);
  bench.preparse_callback([&](size_t /*arguments*/) {
    settings.output = kDefaultFolder;
    settings.jobs.reset();
    settings.request.options.limits.budget_s = kBenchBudgetS;
    settings.request.options.judge.peers = {Peer::compile};
  });
  add_bench_options(bench, settings);
  add_compiler_options(bench, settings);
  add_tuner_options(bench, settings, kBenchBudgetS);

  CLI::App& repair = add_command(app, "repair", "Mend a candidate's block sizes, warps and stages", settings);
  repair.add_option("TASK", settings.task_path, task_help)->required()->type_name("");
  repair.add_option("CANDIDATE", settings.candidate_path, "A Python file with ModelNew")->required()->type_name("");
  add_output(repair, settings, "FILE", "Where to write it, if it changes", kDefaultRepair);
  repair.preparse_callback([&](size_t /*arguments*/) { settings.output = kDefaultRepair; });

  CLI::App& diagnose = add_command(app, "diagnose", "Find causes and fixes in a profile or a compiler's log", settings);
  diagnose
      .add_option("FILE", settings.task_path,
                  "The output of ncu --csv, msprof, ptxas -v, compute-sanitizer, Triton or nvcc")
      ->required()
      ->type_name("");
  add_chip_option(diagnose, settings);

  CLI::App& serve = add_command(app, "serve", "Judge candidates over HTTP, as rewards for training", settings);
  serve.preparse_callback([&](size_t /*arguments*/) {
    settings.jobs.reset();
    settings.request.options.judge.rules = Rules::kernelgym;
    settings.request.options.judge.timing_s = 0.12;  // timing has the GPU alone, so it bounds the throughput
  });
  add_serve_options(serve, settings);

  const Runners data_commands = add_data_commands(app, settings);

  CLI::App& doctor = add_command(app, "doctor", "Say what is installed, what can run here and what to do", settings);

  for (CLI::App* command : {&optimize, &compile, &judge, &repair, &bench}) add_task_options(*command, settings);
  for (CLI::App* command : {&optimize, &judge, &repair, &bench}) add_judge_options(*command, settings);
  for (CLI::App* command : {&judge, &repair, &serve}) add_target_option(*command, settings);

  for (CLI::App* command : {&optimize, &repair, &bench}) add_model_options(*command, settings.model);
  bench.get_option("--llm")->excludes("--candidates");
  bench.get_option("--allow-read")->excludes("--ray");

  try {
    std::reverse(arguments.begin(), arguments.end());
    app.parse(arguments);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::string command;
    for (const CLI::App* inner = &app; !inner->get_subcommands().empty(); command += inner->get_name() + " ") {
      inner = inner->get_subcommands().front();
    }
    throw UserError(fmt::format("{}; see `kernelwright {}--help`", error.what(), command));
  }
  if (!settings.request.options.chip.empty())
    check_runs_on(settings.choices.target, chip_named(settings.request.options.chip));
  for (const auto& [command, run] : data_commands) {
    if (*command) return run(settings);
  }
  if (optimize) return run_optimize(settings);
  if (compile) return run_compile(settings);
  if (judge) return run_judge(settings);
  if (repair) return run_repair(settings);
  if (diagnose) return run_diagnose(settings);
  if (serve) return run_serve(settings);
  if (bench) return run_bench(settings);
  if (doctor) return run_doctor(settings);
  fmt::print(stderr, "{}", app.help());
  return kExitUsage;
}

}  // namespace

int run_command_line(Settings settings, std::vector<std::string> arguments) {
  const bool json = std::find(arguments.begin(), arguments.end(), "--json") != arguments.end();
  try {
    return parse_and_run(settings, std::move(arguments));
  } catch (const UserError& error) {
    print_failure(error.what(), json);
    return kExitUsage;
  } catch (const std::exception& error) {
    print_failure(error.what(), json);
    return kExitInternalError;
  }
}

}  // namespace kw
