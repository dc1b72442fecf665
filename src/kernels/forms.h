#pragma once

#include <string>
#include <vector>

#include "kernels/source.h"

/// The choices that each template in device/ leaves open, and what follows from them. Elements are named as in
/// numbers.cuh: "float", "Half", "BFloat16" or "Float8".
namespace kw {

/// A kernel and its grid for one problem.
struct CudaLaunch {
  CudaKernel kernel;
  int64_t blocks = 0;
  int tile_rows = 0;  ///< of the tiles that TMA loads of the second operand; the first's have 128
};

/// Its parameters: the tiles of q, k and v; out; log_sum_exp; and the fields of AttentionSizes.
CudaLaunch attention_launch(const std::string& name, const std::string& element, int head, bool is_causal,
                            int64_t heads_in_all, int64_t queries, int cores);

struct MatmulShape {
  std::string element;  ///< of A; "float" is split, against two Halves of B
  bool has_twins = false;
  int64_t batches = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
};

struct MatmulForm {
  Instantiation instantiation;
  std::string name;
  int64_t blocks = 0;
  int tile_rows = 0;
  double seconds = 0;
};

/// The likeliest to be fastest first.
std::vector<MatmulForm> matmul_forms(const MatmulShape& shape, int cores);

struct RowForm {
  Instantiation instantiation;
  std::string name;
  int64_t blocks = 0;
};

/// `reduction` is "kSum", "kMax" or "kMoments", and `lanes` divides the columns. The likeliest to be fastest first.
std::vector<RowForm> row_forms(const std::string& reduction, int64_t rows, int64_t columns, int lanes, int cores);

struct RecurrenceShape {
  std::string cell;  ///< "kTanh", "kRelu", "kGru" or "kLstm"
  int64_t gates = 1;
  int64_t units = 1;
  int64_t directions = 1;
  int64_t batch = 1;
  int64_t steps = 1;
};

struct RecurrenceForm {
  Instantiation instantiation;
  std::string name;
  int64_t blocks = 0;
  double seconds = 0;
};

/// Empty if the weights do not fit in a cluster's registers. The likeliest to be fastest first.
std::vector<RecurrenceForm> recurrence_forms(const RecurrenceShape& shape, int cores);

/// A convolution as a line of positions: see convolution.cuh.
struct LineShape {
  std::string element;  ///< of the source
  bool splits = false;
  int64_t positions = 1;
  int64_t variants = 1;
  int columns = 8;  ///< of one variant: a multiple of 8
  int64_t channels = 1;
  std::vector<int64_t> reaches;  ///< of the taps, ascending
  double instructions = 0;       ///< to finish one result
  double input_share = 1;        ///< of the inputs, what no other variant reads at the same time
  double ragged_ends = 0;        ///< runs of results that end inside a sector, for each unit and column
};

struct LineForm {
  Instantiation instantiation;
  std::string name;
  int64_t blocks = 0;
  double seconds = 0;
};

/// Empty if the weights and a ring do not fit in shared memory together.
std::vector<LineForm> line_forms(const LineShape& shape, int cores);

}  // namespace kw
