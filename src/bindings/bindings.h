#pragma once

#include <nanobind/nanobind.h>

#include "base/error.h"
#include "data/formats/parquet.h"

namespace kw {

// Each adds one area's functions to `kernelwright._core`, from the file of its own name.
void bind_app(nanobind::module_& module);
void bind_graph(nanobind::module_& module);
void bind_kernels(nanobind::module_& module);
void bind_launcher(nanobind::module_& module);
void bind_shortcut(nanobind::module_& module);
void bind_snapshot(nanobind::module_& module);

Parquet parquet_in_python();

/// Calls into Python from any thread. What it raises means that a cluster or a file cannot be used.
auto in_python(const auto& call) {
  const nanobind::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const nanobind::python_error& error) {
    throw UserError(nanobind::str(error.value()).c_str());
  }
}

}  // namespace kw
