#include "app/cli/data_flags.h"

#include <fmt/core.h>

#include <sstream>

#include "app/cli/commands.h"
#include "base/error.h"

namespace kw {

namespace {

/// Under `bench` a task's budget also runs while it waits for cores and the GPU.
constexpr double kBenchBudgetS = 120;
constexpr const char* kDefaultFolder = "bench-results";
constexpr const char* kDefaultDataset = "dataset";
constexpr double kBuildTestShare = 0.05;
/// Timing has the GPU alone, so it bounds how many rows a GPU can make.
constexpr double kBuildTimingS = 0.03;

void add_bench_options(CLI::App& command, Settings& settings) {
  JudgeOptions& judge = settings.request.options.judge;
  command.add_option("--candidates", settings.candidate_path, "Judge this folder's files, named as the tasks are")
      ->type_name("DIR");
  add_selection(command, settings);
  add_fleet_options(command, settings);
  add_optional_number(command, "--time-limit", "SECONDS", settings.bench.time_limit_s, 0, kMostSeconds,
                      "Stop after this long and summarise what is done; 0 only summarises");
  command.add_option("--redo", settings.bench.redo, "Run again tasks that an earlier run finished")
      ->check(CLI::IsMember({"failed", "all"}));
  add_text(command, "--peers", "WHICH",
           "Beside eager: none; compile (the default); graphs, which adds its reduce-overhead mode; cudnn, which adds "
           "cudnn.benchmark; or all",
           [&](const std::string& which) { judge.peers = peers_named(which); });
  add_candidate_options(command, settings);
  command.add_flag("-v,--verbose", settings.verbose, "Show each task's phases and plans");
}

std::pair<double, double> shares_in(const std::string& range) {
  std::istringstream words(range);
  double least = 0;
  double most = 0;
  char dash = 0;
  if (!(words >> least >> dash >> most) || dash != '-' || !words.eof() || least < 0 || least > most || most > 1) {
    throw UserError(fmt::format("--pass-rate {}: expected two shares from 0 to 1, as in 0.1-0.9", range));
  }
  return {least, most};
}

/// Of both `export` and `build`.
void add_row_options(CLI::App& command, Settings& settings) {
  ExportOptions& options = settings.data.exporting;
  add_optional_number(command, "--min-speedup", "X", options.least_speedup, 0, 1e6,
                      "Only kernels timed at this or more");
  command
      .add_option("--exclude", settings.data.exclude,
                  "Leave out these tasks and their near duplicates; may be repeated")
      ->type_name("TASKS")
      ->allow_extra_args(false);
  add_number(command, "--test-share", options.test_share, 0, 1, "Of the graphs, for a split named test");
  command.add_flag("--plans", options.with_plans, "For chat: the compiler's reasons come before its code");
}

void add_synthesis_options(CLI::App& command, SynthesisOptions& options) {
  add_number(command, "--count", options.count, 1, 1e6, "Tasks to make");
  command.add_option("--seed", options.seed, "The same seed gives the same tasks")
      ->type_name("S")
      ->capture_default_str();
  command.add_flag("--small", options.is_small, "Write the same tasks at sizes that run without a GPU");
}

void add_build_options(CLI::App& command, Settings& settings) {
  DataSettings& data = settings.data;
  add_output(command, settings, "DIR", "Where the datasets and tasks go, and a run resumes from", kDefaultDataset);
  add_synthesis_options(command, data.synthesis);
  add_number(command, "--faults", data.injection.per_kernel, 0, 100, "That are to show in a task's kernels");
  add_number(command, "--break-every", data.break_every, 1, 1000, "Put faults into one task in so many");
  add_number(command, "--min-room", data.least_room, 0, 5,
             "Skip tasks that fusion is estimated to speed up by less than this; 0 takes all")
      ->type_name("X");
  add_row_options(command, settings);
  command.get_option("--test-share")->default_str(fmt::format("{}", kBuildTestShare));
  add_optional_number(command, "--time-limit", "SECONDS", data.time_limit_s, 0, kMostSeconds,
                      "Start no more tasks after this long, and write what is done");
  add_number(command, "--budget", settings.request.options.limits.budget_s, 0, kMostSeconds,
             "Seconds to tune each task's kernels; with 0 the cost model decides")
      ->default_str("0");
  command.add_option("--ray", settings.ray_address, "Compile and judge on this Ray cluster")->type_name("ADDRESS");
  command.parse_complete_callback([&command, &settings] {
    if (command.count("--test-share") == 0) settings.data.exporting.test_share = kBuildTestShare;
    if (command.count("--budget") == 0) settings.request.options.limits.budget_s = 0;
    settings.request.options.judge.timing_s = kBuildTimingS;
    settings.runs_own_code_only = true;
  });
}

void add_export_options(CLI::App& command, Settings& settings) {
  ExportOptions& options = settings.data.exporting;
  add_text(command, "FORMAT", "", "kernelbook, chat, verl, archive, repair, corpus or preference",
           [&](const std::string& name) { options.format = format_named(name); })
      ->required();
  add_output(command, settings, "FILE", "A .parquet or .jsonl file, or a folder for the Hugging Face hub", "");
  command.get_option("-o")->required();
  std::vector<std::string> statuses;
  for (int i = 0; i <= static_cast<int>(Status::unsupported); ++i)
    statuses.emplace_back(name_of(static_cast<Status>(i)));
  add_list(command, "--status", options.statuses, "Only rows to which the judge gave one of these")
      ->check(CLI::IsMember(statuses).description(""));
  add_text(command, "--target", "T", "Only kernels in this language; for verl, the edition: triton or ascend",
           [&](const std::string& name) { options.target = target_named(name); });
  add_row_options(command, settings);
  add_optional_number(command, "--min-coverage", "P", options.least_coverage, 0, 1,
                      "Only answers whose own kernels take this share of their time");
  add_list(command, "--author", options.authors, "Only these authors' attempts");
  add_list(command, "--run", options.runs, "Only the attempts of these training runs");
  add_text(command, "--pass-rate", "LOW-HIGH", "Only tasks that models pass so often, as in 0.1-0.9",
           [&](const std::string& range) { options.pass_rates = shares_in(range); });
  add_list(command, "--level", options.levels, "Only tasks of these levels");
  add_list(command, "--from", options.from, "own, imports, or imported files' names; by default all");
  command.add_flag("--verified", options.only_verified, "Of imported rows, only those that verify found sound");
  command.add_flag("--dedupe", options.dedupes, "Remove near duplicates, and from imported rows too");
  command.add_flag("--conversations", options.conversations, "For chat: with the attempts and feedback before a pass");
}

}  // namespace

void add_bench_command(CLI::App& app, Settings& settings, Runners& runners) {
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
  add_task_options(bench, settings);
  add_judge_options(bench, settings);
  add_model_options(bench, settings.model);
  bench.get_option("--llm")->excludes("--candidates");
  bench.get_option("--allow-read")->excludes("--ray");
  runners[&bench] = run_bench;
}

void add_diagnose_command(CLI::App& app, Settings& settings, Runners& runners) {
  CLI::App& diagnose = add_command(app, "diagnose", "Find causes and fixes in a profile or a compiler's log", settings);
  diagnose
      .add_option("FILE", settings.task_path,
                  "The output of ncu --csv, msprof, ptxas -v, compute-sanitizer, Triton or nvcc")
      ->required()
      ->type_name("");
  add_chip_option(diagnose, settings);
  runners[&diagnose] = run_diagnose;
}

void add_data_commands(CLI::App& app, Settings& settings, Runners& runners) {
  DataSettings& data = settings.data;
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
    add_optional_number(command, "-j,--jobs", "N", settings.jobs, 1, 256,
                        "Jobs at once; by default as the cores allow");
    if (name == "verify") return command;
    add_number(command, "--timeout", settings.request.options.judge.timeout_s, 0.001, kMostSeconds,
               "Seconds that one task or candidate may take")
        ->default_str(fmt::format("{:g}", timeout_s));
    return command;
  };
  const double judging_s = JudgeOptions{}.timeout_s;
  const std::string file_help =
      "Parquet or JSON Lines, in the format kernelbook, chat, verl, archive, repair, corpus or preference";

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
  add_synthesis_options(synth, data.synthesis);
  add_optional_number(synth, "--batch-size", "N", data.synthesis.batch_size, 2, 1 << 16,
                      "Of every task; by default what gives each real work for an H100");

  CLI::App& faults = add(dataset, "faults", "Break passing kernels, and keep each failure with its fix",
                         run_dataset_faults, "faults.parquet", judging_s);
  add_output(faults, settings, "FILE", "Where to write the repair rows", "faults.parquet");
  add_chip_option(faults, settings);
  add_list(faults, "--blocks", data.injection.blocks, "Of 32, 64, 128 and 256, for each chip");
  add_list(faults, "--only", data.injection.operations, "Of attention, rope, swiglu and layer_norm");
  add_list(faults, "--kinds", data.injection.kinds, "The faults to inject, as in tail_mask,spill");
  add_number(faults, "--timing", settings.request.options.judge.timing_s, 0, 10, "Seconds that timing may go on");
  CLI::Option* own = faults.add_flag("--archive", data.injection.from_archive,
                                     "Break the archive's passing kernels, not the built-in ones");
  own->excludes("--chip", "--blocks", "--only");
  add_list(faults, "--author", data.injection.authors, "Only these authors' kernels")->needs(own);
  add_number(faults, "--per-kernel", data.injection.per_kernel, 1, 100, "Faults that are to show in each")->needs(own);

  add_build_options(add(dataset, "build", "Make tasks, kernels and faults, and write every format", run_dataset_build,
                        kDefaultDataset),
                    settings);

  CLI::App& corpus =
      *app.add_subcommand("corpus", "Index and search others' kernels and modules")->require_subcommand(1);
  CLI::App& index =
      add(corpus, "add", "Index a source tree's kernels, and try its modules as tasks", run_corpus_add, "", 20);
  index.add_option("DIR", settings.task_path, "A repository, an installed package, or a folder of them")
      ->required()
      ->type_name("");
  add_output(index, settings, "DIR", "Where to write the tasks as files too", "");
  index.add_flag("--kernels-only", data.only_kernels, "Try no module, and so run none of the tree's code");
  add_list(index, "--only", settings.only, "Try only these files' modules: words or globs of their names, as in llama");
  add_list(index, "--skip", settings.skip, "Files whose modules are not tried, given likewise");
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
}

}  // namespace kw
