#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/byte_spans.h"
#include "bindings/bindings.h"
#include "bindings/held_objects.h"

namespace kw {

namespace {

namespace nb = nanobind;

using Objects = std::vector<nb::handle>;

nb::object called(nb::handle function, const Objects& arguments) {
  nb::list list;
  for (const nb::handle it : arguments) list.append(it);
  return function(*list);
}

/// Nested tuples, lists and dicts of constants, with numbered places for tensors.
struct Pattern {
  nb::handle type;  ///< null for a place
  nb::handle constant;
  size_t place = 0;
  Objects keys;
  std::vector<Pattern> items;

  /// Adds what is in its places to `tensors`.
  bool matches(nb::handle value, Objects& tensors) const {
    if (!type.is_valid()) {
      tensors.push_back(value);
      return true;
    }
    if (!value.type().is(type)) return false;
    if (constant.is_valid()) return value.is(constant) || is_equal(value);
    if (nb::len(value) != items.size()) return false;
    if (!PyDict_Check(value.ptr())) {
      const auto item = PyList_Check(value.ptr()) ? PyList_GetItem : PyTuple_GetItem;
      for (Py_ssize_t i = 0; i < std::ssize(items); ++i) {
        if (!items[i].matches(item(value.ptr(), i), tensors)) return false;
      }
      return true;
    }
    size_t i = 0;
    for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
      if (!(key.is(keys[i]) || key.equal(keys[i])) || !items[i].matches(item, tensors)) return false;
      ++i;
    }
    return true;
  }

  bool is_equal(nb::handle value) const {
    const auto is_negative = [](nb::handle it) { return std::signbit(PyFloat_AsDouble(it.ptr())); };
    return value.equal(constant) && (!PyFloat_Check(value.ptr()) || is_negative(value) == is_negative(constant));
  }

  nb::object filled(const Objects& tensors) const {
    if (!type.is_valid()) return nb::borrow(tensors[place]);
    if (constant.is_valid()) return nb::borrow(constant);
    if (type.is(nb::handle(&PyDict_Type))) {
      nb::dict dict;
      for (size_t i = 0; i < items.size(); ++i) dict[keys[i]] = items[i].filled(tensors);
      return std::move(dict);
    }
    nb::list list;
    for (const Pattern& it : items) list.append(it.filled(tensors));
    return type.is(nb::handle(&PyList_Type)) ? nb::object(list) : nb::tuple(list);
  }
};

/// Stands in for an emitted file's `forward`, for the calls that are like one which has passed all its checks: with
/// equal constants, tensors of the same layouts, and the same module. `shortcuts.py` says what each field of `plan` is.
class Shortcut : public HeldObjects {
 public:
  explicit Shortcut(nb::handle plan)
      : arguments_(pattern_of(plan.attr("arguments"), plan.attr("place_of"))),
        result_(pattern_of(plan.attr("result"), plan.attr("place_of"))),
        have_layouts_(hold(plan.attr("have_layouts"))),
        address_of_(hold(plan.attr("address_of"))),
        work_(hold(plan.attr("work"))),
        mark_changed_(hold(plan.attr("mark_changed"))),
        taken_(nb::cast<std::vector<size_t>>(plan.attr("taken"))) {
    for (const nb::handle it : plan.attr("before")) before_.push_back({hold(it), hold(it())});
    for (const nb::handle it : plan.attr("meanwhile")) meanwhile_.push_back({hold(it), hold(it())});
    for (const nb::handle it : plan.attr("spans")) add_span(0, it);
    for (const nb::handle it : plan.attr("weights")) {
      weights_.emplace_back(hold(it[0]), address_of(it[0]));
      add_span(weights_.back().second, it[1]);
    }
    writes_ = std::ranges::any_of(spans_, &ByteSpan::is_written);
  }

  /// The result in a tuple, or None if it does not serve the call. Then nothing has changed.
  nb::object operator()(const nb::tuple& arguments) const {
    Objects tensors;
    const auto stays = [&](const auto& it) { return address_of(it.first) == it.second; };
    if (!arguments_.matches(arguments, tensors) || !called(have_layouts_, tensors).is(Py_True) ||
        !hold_still(before_) || !std::ranges::all_of(weights_, stays) || (writes_ && !lie_apart(tensors)))
      return nb::none();
    nb::list given;
    for (const size_t place : taken_) given.append(tensors[place]);
    const nb::object made = work_(given);
    if (made.is_none() || !hold_still(meanwhile_)) return nb::none();
    if (writes_) mark_changed(tensors);
    for (const nb::handle it : nb::borrow<nb::list>(made)) tensors.push_back(it);
    return nb::make_tuple(result_.filled(tensors));
  }

 private:
  struct Probe {
    nb::handle ask;
    nb::handle answer;
  };

  Pattern pattern_of(nb::handle value, nb::handle place_of) {
    if (const nb::object place = place_of(value); !place.is_none()) return {.place = nb::cast<size_t>(place)};
    Pattern pattern{hold(value.type())};
    if (PyDict_CheckExact(value.ptr())) {
      for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
        pattern.keys.push_back(hold(key));
        pattern.items.push_back(pattern_of(item, place_of));
      }
    } else if (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr())) {
      for (const nb::handle item : value) pattern.items.push_back(pattern_of(item, place_of));
    } else {
      pattern.constant = hold(value);
    }
    return pattern;
  }

  void add_span(uintptr_t begin, nb::handle span) {
    const auto [bytes, is_written] = nb::cast<std::tuple<size_t, bool>>(span);
    spans_.push_back({begin, begin + bytes, is_written});
  }

  static bool hold_still(const std::vector<Probe>& probes) {
    return std::ranges::all_of(probes, [](const Probe& it) { return it.ask().is(it.answer); });
  }

  uintptr_t address_of(nb::handle tensor) const { return nb::cast<uintptr_t>(address_of_(tensor)); }

  bool lie_apart(const Objects& tensors) const {
    std::vector<ByteSpan> spans = spans_;
    for (size_t i = 0; i < tensors.size(); ++i) {
      spans[i].begin = address_of(tensors[i]);
      spans[i].end += spans[i].begin;
    }
    return are_apart(std::move(spans));
  }

  void mark_changed(const Objects& tensors) const {
    nb::list changed;
    for (size_t i = 0; i < spans_.size(); ++i) {
      if (spans_[i].is_written) changed.append(i < tensors.size() ? tensors[i] : weights_[i - tensors.size()].first);
    }
    mark_changed_(changed);
  }

  Pattern arguments_, result_;
  nb::handle have_layouts_, address_of_, work_, mark_changed_;
  std::vector<size_t> taken_;
  std::vector<Probe> before_, meanwhile_;
  std::vector<std::pair<nb::handle, uintptr_t>> weights_;
  std::vector<ByteSpan> spans_;  ///< of the arguments, as if each began at zero, and then of the weights
  bool writes_ = false;
};

void add_leaves(nb::handle value, nb::list& leaves) {
  if (PyDict_CheckExact(value.ptr())) {
    for (const auto [key, item] : nb::borrow<nb::dict>(value)) add_leaves(item, leaves);
  } else if (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr())) {
    for (const nb::handle item : value) add_leaves(item, leaves);
  } else {
    leaves.append(value);
  }
}

}  // namespace

void bind_shortcut(nb::module_& module) {
  nb::class_<Shortcut>(module, "Shortcut", HeldObjects::slots<Shortcut>())
      .def(nb::init<nb::handle>())
      .def("__call__", &Shortcut::operator());
  module.def(
      "leaves_of",
      [](nb::handle value) {
        nb::list leaves;
        add_leaves(value, leaves);
        return leaves;
      },
      nb::arg().none());
}

}  // namespace kw
