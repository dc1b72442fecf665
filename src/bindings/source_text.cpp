#include "base/source_text.h"

#include <nanobind/stl/string.h>

#include "bindings/bindings.h"

namespace kw {

namespace {

namespace nb = nanobind;

std::string decode_in_python(const std::string& bytes) {
  return in_python([&] {
    const nb::object decode = nb::module_::import_("kernelwright.source_text").attr("decode");
    return nb::cast<std::string>(decode(nb::bytes(bytes.data(), bytes.size())));
  });
}

/// As the extension is loaded, so that commands and the API read files alike.
[[gnu::constructor]] void give_decoder() { decode_sources_with(decode_in_python); }

}  // namespace

}  // namespace kw
