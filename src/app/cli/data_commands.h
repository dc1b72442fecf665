#pragma once

#include "app/cli/commands.h"

namespace kw {

// As those of commands.h.
int run_diagnose(const Settings& settings);
int run_bench(const Settings& settings);
int run_dataset_import(const Settings& settings);
int run_dataset_verify(const Settings& settings);
int run_dataset_export(const Settings& settings);
int run_dataset_synth(const Settings& settings);
int run_dataset_faults(const Settings& settings);
int run_corpus_add(const Settings& settings);
int run_corpus_search(const Settings& settings);
int run_report(const Settings& settings);

}  // namespace kw
