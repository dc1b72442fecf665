#pragma once

#include <string>

namespace kw {

/// The imports and the Python functions that `code` uses around its kernels: checks, prepared weights, CUDA graphs.
std::string host_imports(const std::string& code);
std::string host_functions(const std::string& code);

}  // namespace kw
