#pragma once

#include <nanobind/nanobind.h>

namespace kw {

// Each adds one area's functions to `kernelwright._core`, from the file of its own name.
void bind_app(nanobind::module_& module);
void bind_graph(nanobind::module_& module);

}  // namespace kw
