#pragma once

#include "compiler/lower/call.h"

// Capture traces the body of a Python loop that carries tensors just once, between marks:
//
//     state = loop_state(first)    item = loop_item(sequence)    ...    loop_end([state], [next], [item], [output])
//
// The operators between them are lowered like any others, and then become the body of an Iterate node.

namespace kw {

/// The half-precision tensor that `x` holds the values of, else `x`.
Value narrowest(Value x);

bool is_loop_mark(const SourceOperator& op);

/// The end of a loop that is `unrolled` gives a copy of the body for each step, which may have library calls.
Results lower_loop_mark(const Call& call, bool unrolled);

}  // namespace kw
