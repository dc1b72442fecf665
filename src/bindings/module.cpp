#include "base/error.h"
#include "bindings/bindings.h"

NB_MODULE(_core, module) {
  const nanobind::exception<kw::UserError> user_error(module, "UserError");
  const nanobind::exception<kw::InternalError> internal_error(module, "InternalError");
  kw::bind_app(module);
  kw::bind_graph(module);
  kw::bind_kernels(module);
  kw::bind_launcher(module);
  kw::bind_shortcut(module);
  kw::bind_snapshot(module);
}
