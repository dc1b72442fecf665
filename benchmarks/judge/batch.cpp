// Judges a list of jobs with one Judge, as a server would, and prints a line of JSON for each.
//
//   judge_batch PYTHON THREADS < jobs.jsonl
//
// A job has `id`, `task` and `candidate` (their text), and may have `entry_point`, `overrides`, `rules`, `precision`,
// `timeout_s`, `timing_s`, `allow_library`, `profile`, `chip`, `peers`, `seed` and `reports_strict`. Each line also
// says what this process holds.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/files.h"
#include "judge/judge.h"
#include "judge/process/clock.h"

namespace {

using nlohmann::json;

json judge_one(kw::Judge& judge, const json& job) {
  const kw::Task task{{"task.py", job.at("task")},
                      job.value("entry_point", ""),
                      job.value("overrides", std::map<std::string, std::string>{}),
                      kw::precision_named(job.value("precision", "fp32"))};
  kw::JudgeOptions options{.rules = kw::rules_named(job.value("rules", "strict")),
                           .timeout_s = job.value("timeout_s", 300.0),
                           .allow_library = job.value("allow_library", false),
                           .profile = job.value("profile", false),
                           .chip = job.value("chip", "")};
  options.timing_s = job.value("timing_s", options.timing_s);
  options.reports_strict = job.value("reports_strict", false);
  if (job.contains("seed")) options.seed = job["seed"].get<uint64_t>();
  if (job.value("peers", false))
    options.peers = {kw::Peer::compile, kw::Peer::eager_cudnn_benchmark, kw::Peer::compile_cudnn_benchmark};
  json line = judge.judge(task, {"candidate.py", job.at("candidate")}, options);

  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  line["id"] = job.at("id");
  line["resident_kib"] = 4 * pages;
  line["descriptors"] = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  return line;
}

void judge_all(const std::string& python, int threads) {
  kw::ForkServer server({python, kw::state_folder()});
  kw::Judge judge(server);
  server.machine();
  const double start = kw::steady_seconds();
  std::mutex input;
  std::mutex output;
  const auto next_job = [&](std::string& text) {
    const std::lock_guard lock(input);
    return static_cast<bool>(std::getline(std::cin, text));
  };
  const auto work = [&] {
    for (std::string text; next_job(text);) {
      json line = judge_one(judge, json::parse(text));
      line["finished_s"] = kw::steady_seconds() - start;
      const std::lock_guard lock(output);
      std::cout << line << std::endl;
    }
  };
  std::vector<std::jthread> pool;
  pool.reserve(threads);
  for (int i = 0; i < threads; ++i) pool.emplace_back(work);
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) throw std::runtime_error("usage: judge_batch PYTHON THREADS < jobs.jsonl");
  judge_all(arguments[1], std::stoi(arguments[2]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
