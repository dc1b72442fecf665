#include <fmt/core.h>
#include <nanobind/stl/string.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "bindings/bindings.h"
#include "data/json_view.h"

namespace kw {

namespace {

namespace nb = nanobind;
using Json = nlohmann::ordered_json;

constexpr int kMostDepth = 64;

std::string text_of(nb::handle value) {
  std::string text;
  if (!nb::try_cast(value, text)) throw UserError("it has half of a UTF-16 surrogate pair, which is no character");
  return text;
}

/// Not by way of JSON text: that has no bytes and no NaN, and a dataset has gigabytes of strings.
Json from_python(nb::handle value, int depth = 0) {
  if (depth > kMostDepth) throw UserError(fmt::format("it is nested more than {} deep", kMostDepth));
  if (value.is_none()) return {};
  if (nb::isinstance<nb::str>(value)) return text_of(value);
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::int_>(value)) {
    int64_t number = 0;
    uint64_t large = 0;
    if (nb::try_cast(value, number)) return number;
    if (nb::try_cast(value, large)) return large;
    return std::strtod(nb::str(value).c_str(), nullptr);
  }
  if (nb::isinstance<nb::bytes>(value)) {
    const auto bytes = nb::borrow<nb::bytes>(value);
    return Json::binary(std::vector<uint8_t>(bytes.c_str(), bytes.c_str() + bytes.size()));
  }
  if (nb::isinstance<nb::tuple>(value)) return {{"key", from_python(value[0])}, {"value", from_python(value[1])}};
  Json parts = nb::isinstance<nb::dict>(value) ? Json::object() : Json::array();
  for (const nb::handle part : value) {
    if (parts.is_object()) {
      add_new_key(parts, text_of(part), from_python(value[part], depth + 1));
    } else {
      parts.push_back(from_python(part, depth + 1));
    }
  }
  return parts;
}

nb::object to_python(const Json& value) {
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
  }
  if (value.is_boolean()) return nb::bool_(value.get<bool>());
  if (value.is_number_float()) return nb::float_(value.get<double>());
  if (value.is_number_unsigned()) return nb::int_(value.get<uint64_t>());
  if (value.is_number()) return nb::int_(value.get<int64_t>());
  if (value.is_binary()) return nb::bytes(value.get_binary().data(), value.get_binary().size());
  if (value.is_array()) {
    nb::list items;
    for (const Json& item : value) items.append(to_python(item));
    return items;
  }
  if (value.is_null()) return nb::none();
  nb::dict fields;
  for (const auto& field : value.items()) fields[to_python(field.key())] = to_python(field.value());
  return fields;
}

nb::object open(TableKind kind, const char* role, const std::string& path, const auto&... arguments) {
  const char* module = kind == TableKind::parquet ? "kernelwright.parquet" : "kernelwright.json_lines";
  return nb::module_::import_(module).attr(role)(nb::bytes(path.data(), path.size()), arguments...);
}

class TableSink : public RowSink {
 public:
  TableSink(TableKind kind, const std::string& path, const Json& types) {
    in_python([&] { writer_ = open(kind, "Writer", path, to_python(types)); });
  }
  TableSink(const TableSink&) = delete;
  TableSink& operator=(const TableSink&) = delete;
  ~TableSink() override {
    const nb::gil_scoped_acquire gil;
    writer_.reset();
  }

  void add(const Json& row) override {
    in_python([&] { writer_.attr("add")(to_python(row)); });
  }
  void close() override {
    in_python([&] { writer_.attr("close")(); });
  }

 private:
  nb::object writer_;
};

Json row_or_fault(nb::handle row) {
  try {
    return from_python(row);
  } catch (const UserError& fault) {
    return fault.what();
  }
}

Json parse(const std::string& text) {
  return in_python([&] { return from_python(nb::module_::import_("json").attr("loads")(text)); });
}

Json read_rows(TableKind kind, const std::string& path, const std::function<void(Json)>& take) {
  const nb::gil_scoped_acquire gil;
  try {
    const nb::object reader = open(kind, "Reader", path);
    for (const nb::handle item : reader) {
      Json row = row_or_fault(item);
      const nb::gil_scoped_release released;
      take(std::move(row));
    }
    return from_python(reader.attr("types"));
  } catch (const nb::python_error& error) {
    throw UserError(fmt::format("cannot read {}: {}", path, nb::str(error.value()).c_str()));
  }
}

}  // namespace

Parquet parquet_in_python() {
  const auto create = [](TableKind kind, const std::string& path, const Json& types) {
    return std::make_unique<TableSink>(kind, path, types);
  };
  return {read_rows, create, parse};
}

}  // namespace kw
