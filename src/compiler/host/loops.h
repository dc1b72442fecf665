#pragma once

#include "compiler/host/program.h"

namespace kw::host {

/// Turns statements that repeat into loops over a function. Tracing has unrolled the model's own loops, and fusion has
/// moved work across their ends, so a loop is found again in what the host does, wherever its turns now begin:
///
///     a = fused_linear(self.layers[0].weight, x)            for layer in self.layers:
///     b = run_layer_norm(self.layers[0].gain, a)                x = launch_layer(layer, x)
///     c = fused_linear(self.layers[1].weight, b)
///     ...
///
/// The launches and their order stay as they were. Loops are then sought inside each new function.
void roll_loops(Program& program);

}  // namespace kw::host
