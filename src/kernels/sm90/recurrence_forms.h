#pragma once

#include "kernels/source.h"

namespace kw::sm90 {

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
  int64_t rows = 1;  ///< of the batch, that a cluster takes in one direction
  double seconds = 0;
};

/// Empty if the weights do not fit in a cluster's registers. The likeliest to be fastest first.
std::vector<RecurrenceForm> recurrence_forms(const RecurrenceShape& shape, int cores);

}  // namespace kw::sm90
