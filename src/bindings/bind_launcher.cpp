#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings/bindings.h"
#include "bindings/held_objects.h"
#include "hardware/launch_list.h"

namespace kw {

namespace {

namespace nb = nanobind;

constexpr uintptr_t kAlignment = 16;  ///< which the kernels were compiled for

using Argument = std::tuple<nb::bytes, int, int64_t>;
using Launch = std::tuple<uintptr_t, std::array<unsigned, 3>, unsigned, unsigned, bool, std::vector<Argument>>;

std::vector<KernelLaunch> launches_of(const std::vector<Launch>& given) {
  std::vector<KernelLaunch> launches;
  for (const auto& [function, grid, threads, shared_bytes, overlaps, arguments] : given) {
    launches.push_back({function, grid, threads, shared_bytes, overlaps});
    for (const auto& [bytes, tensor, offset] : arguments)
      launches.back().arguments.push_back({{bytes.c_str(), bytes.size()}, tensor, offset});
  }
  return launches;
}

/// The work of a call that only launches kernels: it allocates, and launches them on PyTorch's current stream.
class Launcher : public HeldObjects {
 public:
  /// `memory` has PyTorch's functions, and `allocations` the arguments of its `allocate` for each new tensor.
  /// `record` names the device, and keeps alive what the launches point to.
  Launcher(const std::array<uintptr_t, 4>& driver, uintptr_t context, const std::vector<Launch>& launches,
           nb::handle memory, nb::handle record, nb::tuple allocations)
      : list_({driver[0], driver[1], driver[2], driver[3]}, context, launches_of(launches)),
        device_(hold(hold(record).attr("device"))),
        allocations_(hold(allocations)),
        allocate_(hold(memory.attr("allocate"))),
        address_of_(hold(memory.attr("address_of"))),
        current_device_(hold(memory.attr("current_device"))),
        current_stream_(hold(memory.attr("current_stream"))) {}

  /// The new tensors, or None if it cannot serve the call. Launches count the given tensors first, and then those.
  nb::object operator()(const nb::list& given) const {
    if (!current_device_().equal(device_)) return nb::none();
    std::vector<uintptr_t> addresses;
    for (const nb::handle tensor : given) {
      if (addresses.emplace_back(nb::cast<uintptr_t>(address_of_(tensor))) % kAlignment != 0) return nb::none();
    }
    nb::list made;
    for (const nb::handle how : nb::borrow<nb::tuple>(allocations_)) {
      const nb::object tensor = nb::steal(PyObject_CallObject(allocate_.ptr(), how.ptr()));
      if (!tensor.is_valid()) throw nb::python_error();
      addresses.push_back(nb::cast<uintptr_t>(address_of_(tensor)));
      made.append(tensor);
    }
    const auto stream = nb::cast<uintptr_t>(current_stream_(device_));
    {
      const nb::gil_scoped_release others_run;  // a launch waits if the device's queue is full
      list_.run(stream, addresses);
    }
    return std::move(made);
  }

 private:
  LaunchList list_;
  nb::handle device_, allocations_, allocate_, address_of_, current_device_, current_stream_;
};

}  // namespace

void bind_launcher(nb::module_& module) {
  nb::class_<Launcher>(module, "Launcher", HeldObjects::slots<Launcher>())
      .def(nb::init<const std::array<uintptr_t, 4>&, uintptr_t, const std::vector<Launch>&, nb::handle, nb::handle,
                    nb::tuple>())
      .def("__call__", &Launcher::operator());
}

}  // namespace kw
