#include <algorithm>
#include <array>
#include <vector>

#include "bindings/bindings.h"

namespace kw {

namespace {

/// What some dicts hold under some keys, how long some containers are, and the classes of some objects. A compiled
/// module asks before each call whether any has changed, and for a language model that is about a thousand questions.
class Snapshot {
 public:
  Snapshot(const nanobind::list& tables, const nanobind::list& keys, const nanobind::list& containers,
           const nanobind::list& objects) {
    for (size_t i = 0; i < tables.size(); ++i) {
      const auto table = nanobind::cast<nanobind::dict>(tables[i]);
      const nanobind::object key = keys[i];
      entries_.push_back({table, key, nanobind::borrow(PyDict_GetItem(table.ptr(), key.ptr()))});
    }
    for (const nanobind::handle it : containers) lengths_.emplace_back(nanobind::borrow(it), PyObject_Size(it.ptr()));
    for (const nanobind::handle it : objects) classes_.emplace_back(nanobind::borrow(it), nanobind::borrow(it.type()));
  }

  bool holds() const {
    const auto is_kept = [](const Entry& it) { return PyDict_GetItem(it.table.ptr(), it.key.ptr()) == it.value.ptr(); };
    return std::ranges::all_of(entries_, is_kept) &&
           std::ranges::all_of(lengths_, [](const auto& it) { return PyObject_Size(it.first.ptr()) == it.second; }) &&
           std::ranges::all_of(classes_, [](const auto& it) { return it.first.type().is(it.second); });
  }

  /// Shows Python's collector what it holds, as the module may lead back to it.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nanobind::inst_ready(self)) return 0;
    const Snapshot& snapshot = *nanobind::inst_ptr<Snapshot>(self);
    std::vector<PyObject*> held;
    for (const Entry& it : snapshot.entries_) held.insert(held.end(), {it.table.ptr(), it.key.ptr(), it.value.ptr()});
    for (const auto& it : snapshot.lengths_) held.push_back(it.first.ptr());
    for (const auto& it : snapshot.classes_) held.insert(held.end(), {it.first.ptr(), it.second.ptr()});
    for (PyObject* it : held) Py_VISIT(it);
    return 0;
  }

 private:
  struct Entry {
    nanobind::object table;
    nanobind::object key;
    nanobind::object value;  ///< null if it is absent
  };

  std::vector<Entry> entries_;
  std::vector<std::pair<nanobind::object, Py_ssize_t>> lengths_;
  std::vector<std::pair<nanobind::object, nanobind::object>> classes_;
};

}  // namespace

void bind_snapshot(nanobind::module_& module) {
  static const std::array<PyType_Slot, 2> slots{{{Py_tp_traverse, reinterpret_cast<void*>(Snapshot::traverse)}, {}}};
  nanobind::class_<Snapshot>(module, "Snapshot", nanobind::type_slots(slots.data()))
      .def(nanobind::init<const nanobind::list&, const nanobind::list&, const nanobind::list&, const nanobind::list&>())
      .def("holds", &Snapshot::holds);
}

}  // namespace kw
