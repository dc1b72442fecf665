#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "kernels/operators.h"

namespace kw {

void bind_kernels(nanobind::module_& module) {
  nanobind::class_<CudaLaunch>(module, "CudaLaunch")
      .def_prop_ro("name", [](const CudaLaunch& it) { return it.kernel.name; })
      .def_prop_ro("source", [](const CudaLaunch& it) { return it.kernel.source; })
      .def_prop_ro("threads", [](const CudaLaunch& it) { return it.kernel.threads; })
      .def_prop_ro("shared_bytes", [](const CudaLaunch& it) { return it.kernel.shared_bytes; })
      .def_ro("blocks", &CudaLaunch::blocks)
      .def_ro("tile_rows", &CudaLaunch::tile_rows);
  module.def("cuda_headers", [](const std::string& source) { return headers_of(source); });
  module.def("attention_launches", [](const std::string& element, int head, bool is_causal, int64_t heads_in_all,
                                      int64_t queries, int cores) {
    return std::vector{attention_launch(element, head, is_causal, heads_in_all, queries, cores)};
  });
  module.def("swiglu_launches", swiglu_launches);
  module.def("add_norm_launches", add_norm_launches);
  module.def("quantize_launches", quantize_launches);
  module.def("rope_launches", [](const std::string& element, const std::string& angle, bool is_interleaved,
                                 int64_t batches, int64_t query_heads, int64_t key_heads, int64_t length,
                                 int64_t head_size, int64_t pairs, int64_t alignment) {
    return std::vector{rope_launch(element, angle, is_interleaved,
                                   {batches, query_heads, key_heads, length, head_size, pairs, alignment})};
  });
}

}  // namespace kw
