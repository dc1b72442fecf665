#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "worker/sandbox.h"
#include "worker/stopwatch.h"
#include "worker/warden.h"

namespace nb = nanobind;

NB_MODULE(_native, module) {
  module.def("enter_sandbox", &kw::enter_sandbox);
  module.def("adopt_orphans", &kw::adopt_orphans);
  module.def("watch_worker", &kw::watch_worker);
  nb::class_<kw::Stopwatch>(module, "Stopwatch")
      .def(nb::init<uint64_t, uint64_t>())
      .def("whole_ms",
           [](const kw::Stopwatch& stopwatch, const nb::callable& call, const nb::tuple& arguments) {
             nb::object result;
             const double ms = stopwatch.whole_ms([&] { result = call(*arguments); });
             return nb::make_tuple(ms, result);
           })
      .def("device_ms",
           [](const kw::Stopwatch& stopwatch, const nb::callable& call, int repeats, const nb::callable& reset) {
             return stopwatch.device_ms([&] { call(); }, repeats, [&] { reset(); });
           });
}
