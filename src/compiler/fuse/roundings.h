#pragma once

#include "compiler/fuse/fusion.h"

namespace kw {

/// Eager rounds to bfloat16 after every operator, and in an epilogue that takes as long as the operators do:
///
///     before   bfloat16(float(bfloat16(float(bfloat16(dot + bias)) - shift)) * scale)
///     after    bfloat16((dot + bias - shift) * scale)
///
/// An implied rounding is skipped if it follows a contraction, whose last bits are not eager's anyway. It stays if any
/// kernel stores it, so that all who read a value agree on it, or if it leads to a comparison or another step.
Graph with_fewer_roundings(Graph graph, const Plan& plan);

}  // namespace kw
