#include "app/cli/command_line.h"

#include <fmt/core.h>

#include <algorithm>

#include "app/cli/commands.h"
#include "app/cli/data_flags.h"
#include "app/cli/flags.h"
#include "app/output.h"
#include "base/error.h"

namespace kw {

namespace {

constexpr const char* kDefaultFile = "model_new.py";
constexpr const char* kDefaultRepair = "repaired.py";
/// Timing has the GPU alone, so it bounds a server's throughput.
constexpr double kServiceTimingS = 0.05;

/// Of both `serve` and `mcp`.
void add_service_options(CLI::App& command, Settings& settings) {
  ServeSettings& serve = settings.serve;
  add_fleet_options(command, settings);
  add_chip_option(command, settings);
  add_number(command, "--timing", settings.request.options.judge.timing_s, 0, 10,
             "Seconds that timing may go on to narrow its interval")
      ->default_str(fmt::format("{}", kServiceTimingS));
  command.add_flag("--no-cache", serve.no_cache, "Judge anew code that has been judged before");
  command.add_flag("--allow-profile", serve.allows_profile,
                   "Let clients ask for profilers, which run outside the sandbox");
  command.add_flag("--allow-corpus", serve.allows_corpus, "Let MCP clients search the corpus, and so read its code");
  add_number(command, "--correct-weight", serve.weights.correct, 0, 1e6, "Of the reward");
  add_number(command, "--speed-weight", serve.weights.speed, 0, 1e6, "Likewise");
  add_number(command, "--coverage-weight", serve.weights.coverage, 0, 1e6, "Likewise");
  add_number(command, "--speedup-clip", serve.weights.clip, 0, 1e6, "The most speedup that earns reward");
  command.preparse_callback([&](size_t /*arguments*/) {
    settings.jobs.reset();
    settings.request.options.judge.rules = Rules::kernelgym;
    settings.request.options.judge.timing_s = kServiceTimingS;
  });
}

void add_serve_options(CLI::App& command, Settings& settings) {
  ServeSettings& serve = settings.serve;
  JudgeOptions& judge = settings.request.options.judge;
  command.add_option("--host", serve.host, "Any but loopback needs a token in KERNELWRIGHT_TOKEN")
      ->type_name("ADDRESS")
      ->capture_default_str();
  add_number(command, "--port", serve.port, 0, 65535, "0 takes any free one");
  command.add_flag("--no-token", serve.no_token, "Serve without a token, for clients that cannot send one");
  add_text(command, "--rules", "R", "For KernelGYM's routes: kernelgym (the default), kernelbench or strict",
           [&](const std::string& name) { judge.rules = rules_named(name); });
  add_optional_number(
      command, "--wait", "SECONDS", serve.wait_s, 0, 3600,
      "How long a submission waits for its result; by default an hour for /evaluate, and 0 for /v1/jobs");
  command.add_option("--queue", serve.queue_path, "The file of jobs; by default in the state folder")
      ->type_name("FILE");
  add_number(command, "--capacity", serve.capacity, 1, 1e12, "Waiting jobs, past which the answer is 429");
  add_number(command, "--keep-days", serve.keep_days, 1, 1e5, "That a result can be fetched for");
  add_service_options(command, settings);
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

  Runners runners;
  add_bench_command(app, settings, runners);

  CLI::App& repair = add_command(app, "repair", "Mend a candidate's block sizes, warps and stages", settings);
  repair.add_option("TASK", settings.task_path, task_help)->required()->type_name("");
  repair.add_option("CANDIDATE", settings.candidate_path, "A Python file with ModelNew")->required()->type_name("");
  add_output(repair, settings, "FILE", "Where to write it, if it changes", kDefaultRepair);
  repair.preparse_callback([&](size_t /*arguments*/) { settings.output = kDefaultRepair; });

  add_diagnose_command(app, settings, runners);

  CLI::App& serve = add_command(app, "serve", "Judge candidates over HTTP, as rewards for training", settings);
  add_serve_options(serve, settings);

  CLI::App& mcp =
      add_command(app, "mcp", "Give an agent the judge and the compiler, over standard input and output", settings);
  add_service_options(mcp, settings);

  add_data_commands(app, settings, runners);

  CLI::App& doctor = add_command(app, "doctor", "Say what is installed, what can run here and what to do", settings);

  for (CLI::App* command : {&optimize, &compile, &judge, &repair}) add_task_options(*command, settings);
  for (CLI::App* command : {&optimize, &judge, &repair}) add_judge_options(*command, settings);
  for (CLI::App* command : {&judge, &repair, &serve, &mcp}) add_target_option(*command, settings);

  for (CLI::App* command : {&optimize, &repair}) add_model_options(*command, settings.model);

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
  for (const auto& [command, run] : runners) {
    if (*command) return run(settings);
  }
  if (optimize) return run_optimize(settings);
  if (compile) return run_compile(settings);
  if (judge) return run_judge(settings);
  if (repair) return run_repair(settings);
  if (serve) return run_serve(settings);
  if (mcp) return run_mcp(settings);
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
