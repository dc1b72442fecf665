#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "app/settings.h"

// The flags that several commands share. Each `add_` function makes its flags write into `settings`.
namespace kw {

inline constexpr double kMostSeconds = 1e6;

/// What runs each command, and gives its exit status.
using Runners = std::map<const CLI::App*, int (*)(const Settings&)>;

/// Accepts a finite number from `least` to `most`.
CLI::Validator between(double least, double most);

template <typename T>
CLI::Option* add_number(CLI::App& command, const std::string& flag, T& value, double least, double most,
                        const std::string& help) {
  return command.add_option(flag, value, help)->type_name("N")->check(between(least, most))->capture_default_str();
}

/// For a number whose default is no constant, and which `help` therefore describes.
template <typename T>
void add_optional_number(CLI::App& command, const std::string& flag, const std::string& type, std::optional<T>& value,
                         double least, double most, const std::string& help) {
  const auto take = [&value](T number) { value = number; };
  command.add_option_function<T>(flag, take, help)->type_name(type)->check(between(least, most));
}

template <typename T>
CLI::Option* add_list(CLI::App& command, const std::string& flag, std::vector<T>& values, const std::string& help) {
  return command.add_option(flag, values, help)->type_name("LIST")->delimiter(',')->allow_extra_args(false);
}

CLI::Option* add_text(CLI::App& command, const std::string& flag, const std::string& type, const std::string& help,
                      const std::function<void(const std::string&)>& take);
void add_pairs(CLI::App& command, const std::string& flag, std::map<std::string, std::string>& pairs,
               const std::string& help);
CLI::App& add_command(CLI::App& app, const std::string& name, const std::string& help, Settings& settings);
void add_chip_option(CLI::App& command, Settings& settings);
void add_task_options(CLI::App& command, Settings& settings);
void add_target_option(CLI::App& command, Settings& settings);
void add_compiler_options(CLI::App& command, Settings& settings);
void add_judge_options(CLI::App& command, Settings& settings);
void add_candidate_options(CLI::App& command, Settings& settings);
void add_tuner_options(CLI::App& command, Settings& settings, double budget_s);
void add_fleet_options(CLI::App& command, Settings& settings);
void add_model_options(CLI::App& command, ModelSettings& model);
void add_selection(CLI::App& command, Settings& settings);
void add_output(CLI::App& command, Settings& settings, const std::string& type, const std::string& help,
                const std::string& fallback);

}  // namespace kw
