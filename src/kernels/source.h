#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kw {

/// One kernel for NVRTC: an instantiation of a template in device/ or sm90/, which it includes by name.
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

/// `declarations` follow the Form. `body` has the kernel's statements.
CudaKernel kernel_of(const std::string& name, const Instantiation& instantiation, const std::string& declarations,
                     const std::vector<std::string>& parameters, const std::string& body);

/// A statement of a kernel's body, with the items on lines of their own if it is too long for one.
std::string statement_of(const std::string& head, const std::vector<std::string>& items, const std::string& tail);

/// "static constexpr int kStages = 4;"
std::string form_number(std::string_view name, int64_t value);
std::string form_flag(std::string_view name, bool value);
std::string form_type(std::string_view name, std::string_view type);

/// Where wgmma finds its operands. B is always in shared memory.
struct Operands {
  bool is_a_in_registers = false;
  bool is_a_transposed = false;
  bool is_b_transposed = false;
};

/// A member function of a Form: one wgmma of 64 rows and `columns` columns. `element` is a type of numbers.cuh.
std::string form_product(std::string_view name, std::string_view element, int columns, Operands operands);

/// The headers that `source` includes, directly or not, by name.
std::map<std::string, std::string> headers_of(std::string_view source);

}  // namespace kw
