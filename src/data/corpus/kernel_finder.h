#pragma once

#include <string>
#include <vector>

#include "store/corpus.h"

namespace kw {

/// Whether the corpus keeps a file of this name: Python, C++ or CUDA.
bool is_source_file(const std::string& path);

/// The Triton, Pallas and CUDA kernels that a file defines. One inside a function is given as that whole function.
std::vector<Excerpt> kernels_in(const std::string& path, const std::string& content);

}  // namespace kw
