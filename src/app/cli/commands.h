#pragma once

#include "app/settings.h"

namespace kw {

inline constexpr int kExitPass = 0;
inline constexpr int kExitOtherVerdict = 1;
inline constexpr int kExitUsage = 2;
inline constexpr int kExitInternalError = 3;

// Each runs one command and gives its exit status. Wrong usage and unreadable files are UserErrors.
int run_optimize(const Settings& settings);
int run_compile(const Settings& settings);
int run_judge(const Settings& settings);
int run_repair(const Settings& settings);
int run_serve(const Settings& settings);
int run_mcp(const Settings& settings);
int run_doctor(const Settings& settings);
int run_diagnose(const Settings& settings);
int run_bench(const Settings& settings);
int run_dataset_import(const Settings& settings);
int run_dataset_verify(const Settings& settings);
int run_dataset_export(const Settings& settings);
int run_dataset_synth(const Settings& settings);
int run_dataset_faults(const Settings& settings);
int run_dataset_build(const Settings& settings);
int run_corpus_add(const Settings& settings);
int run_corpus_search(const Settings& settings);
int run_report(const Settings& settings);

}  // namespace kw
