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

}  // namespace kw
