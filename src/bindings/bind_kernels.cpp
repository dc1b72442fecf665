#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "kernels/operators.h"
#include "kernels/sm90/attention_passes.h"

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
  module.def("attention_launches", [](bool is_backward, const std::string& element, int depth, bool is_causal,
                                      const std::string& mask, bool drops) {
    const sm90::AttentionOperator op{element, depth, is_causal, mask, drops};
    const sm90::AttentionPass pass = is_backward ? sm90::attention_backward(op) : sm90::attention_forward(op);
    std::vector<CudaLaunch> launches;
    for (const CudaKernel& kernel : pass.kernels) launches.push_back({kernel, 0, pass.rows});
    return launches;
  });
  module.def("heads_in_a_tile", sm90::heads_in_a_tile);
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
