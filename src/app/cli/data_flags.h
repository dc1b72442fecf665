#pragma once

#include "app/cli/flags.h"

namespace kw {

void add_bench_command(CLI::App& app, Settings& settings, Runners& runners);
void add_diagnose_command(CLI::App& app, Settings& settings, Runners& runners);
/// `dataset`, `corpus` and `report`.
void add_data_commands(CLI::App& app, Settings& settings, Runners& runners);

}  // namespace kw
