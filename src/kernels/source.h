#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kw {

/// The shared memory that a block can have on Hopper.
inline constexpr int64_t kHopperSharedBytes = 232448;

/// One kernel for NVRTC: an instantiation of a template in device/, which it includes by name.
struct CudaKernel {
  std::string name;
  std::string source;
  int threads = 0;
  int64_t shared_bytes = 0;
};

/// What a template asks of one instantiation, before its caller has said what it computes.
struct Instantiation {
  std::string header;
  std::vector<std::string> form;  ///< the members of the struct Form
  int threads = 0;
  int64_t shared_bytes = 0;
  int cluster = 1;
  int blocks_per_core = 1;  ///< that must fit, which bounds its registers
};

/// `declarations` follow the Form. `body` is the kernel's one statement.
CudaKernel kernel_of(const std::string& name, const Instantiation& instantiation, const std::string& declarations,
                     const std::vector<std::string>& parameters, const std::string& body);

/// "static constexpr int kStages = 4;"
std::string form_number(std::string_view name, int64_t value);
std::string form_flag(std::string_view name, bool value);

/// Where wgmma finds its operands. B is always in shared memory.
enum class Operands { Shared, AInRegisters, AInRegistersBTransposed };

/// A member function of a Form: one wgmma of 64 rows and `columns` columns. `element` is a type of numbers.cuh.
std::string form_product(std::string_view name, std::string_view element, int columns, Operands operands);

/// The headers that `source` includes, directly or not, by name.
std::map<std::string, std::string> headers_of(std::string_view source);

/// The Python that compiles and launches a kernel: kernelwright/cuda_launch.py.
std::string_view launcher_text();

}  // namespace kw
