#pragma once

#include <cstdlib>

#include "judge/process/worker.h"

namespace kw {

/// One server for all tests, because starting it takes seconds.
inline ForkServer& test_server() {
  static ForkServer server = [] {
    setenv("PYTHONPATH", KERNELWRIGHT_ROOT "/python:" KERNELWRIGHT_ROOT "/tests/judge/handlers", 1);
    setenv("TEST_SECRET", "swordfish", 1);
    return ForkServer({.python = KERNELWRIGHT_PYTHON});
  }();
  return server;
}

}  // namespace kw
