#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "app/command_line.h"
#include "bindings/bindings.h"

namespace kw {

namespace nb = nanobind;

void bind_app(nb::module_& module) { module.def("main", &run_command_line, nb::call_guard<nb::gil_scoped_release>()); }

}  // namespace kw
