#pragma once

#include <nanobind/nanobind.h>

#include <array>

namespace kw {

/// A base for a class that keeps Python's objects, which may lead back to it. Python's collector sees them all.
class HeldObjects {
 public:
  template <class Derived>
  static nanobind::type_slots slots() {
    static const std::array<PyType_Slot, 2> all{{{Py_tp_traverse, reinterpret_cast<void*>(traverse<Derived>)}, {}}};
    return {all.data()};
  }

 protected:
  nanobind::handle hold(nanobind::handle object) {
    held_.append(object);
    return object;
  }

 private:
  template <class Derived>
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nanobind::inst_ready(self)) Py_VISIT(nanobind::inst_ptr<Derived>(self)->held_.ptr());
    return 0;
  }

  nanobind::list held_;
};

}  // namespace kw
