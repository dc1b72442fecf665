#include <algorithm>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/held_objects.h"

namespace kw {

namespace {

/// What some dicts hold under some keys, how long some containers are, and the classes of some objects. A compiled
/// module asks before each call whether any has changed, and for a language model that is about a thousand questions.
class Snapshot : public HeldObjects {
 public:
  Snapshot(const nanobind::list& tables, const nanobind::list& keys, const nanobind::list& containers,
           const nanobind::list& objects) {
    for (size_t i = 0; i < tables.size(); ++i) {
      const auto table = nanobind::cast<nanobind::dict>(tables[i]);
      const nanobind::object key = keys[i];
      const nanobind::handle value = PyDict_GetItem(table.ptr(), key.ptr());
      entries_.push_back({hold(table), hold(key), value.is_valid() ? hold(value) : value});
    }
    for (const nanobind::handle it : containers) lengths_.emplace_back(hold(it), PyObject_Size(it.ptr()));
    for (const nanobind::handle it : objects) classes_.emplace_back(hold(it), hold(it.type()));
  }

  bool holds() const {
    const auto is_kept = [](const Entry& it) { return PyDict_GetItem(it.table.ptr(), it.key.ptr()) == it.value.ptr(); };
    return std::ranges::all_of(entries_, is_kept) &&
           std::ranges::all_of(lengths_, [](const auto& it) { return PyObject_Size(it.first.ptr()) == it.second; }) &&
           std::ranges::all_of(classes_, [](const auto& it) { return it.first.type().is(it.second); });
  }

 private:
  struct Entry {
    nanobind::handle table;
    nanobind::handle key;
    nanobind::handle value;  ///< null if it is absent
  };

  std::vector<Entry> entries_;
  std::vector<std::pair<nanobind::handle, Py_ssize_t>> lengths_;
  std::vector<std::pair<nanobind::handle, nanobind::handle>> classes_;
};

}  // namespace

void bind_snapshot(nanobind::module_& module) {
  nanobind::class_<Snapshot>(module, "Snapshot", HeldObjects::slots<Snapshot>())
      .def(nanobind::init<const nanobind::list&, const nanobind::list&, const nanobind::list&, const nanobind::list&>())
      .def("holds", &Snapshot::holds);
}

}  // namespace kw
