// Problems for rows.cuh: a norm after a scaled residual add, and quantising to FP8.
#pragma once

#include "rows.cuh"

// sum = residual + alpha x, and out = norm(sum) weight + bias. The norm sees the sum as it is stored. It is a
// LayerNorm under Reduction::kMoments and an RMSNorm under kSum. `weight` and `bias` may be null.
template <class Form>
struct AddNorm {
  using T = typename Form::Element;
  static constexpr int kLanes = Form::kLanes;
  static constexpr bool kCentres = Form::kReduction == Reduction::kMoments;
  using Held = Pack<float, kLanes>;
  const T *x, *residual;
  const typename Form::Weight *weight, *bias;
  T *out, *sum;
  int columns;
  float alpha, epsilon;

  DEVICE Held read(i64 row, int column, Held& held) const {
    const auto a = load<kLanes>(x + row * columns + column);
    const auto b = load<kLanes>(residual + row * columns + column);
    Held terms;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      held[i] = rounded<T>(widen(b[i]) + alpha * widen(a[i]));
      terms[i] = kCentres ? held[i] : held[i] * held[i];
    }
    return terms;
  }

  DEVICE void write(i64 row, int column, const Held& held, Summary summary) const {
    const float scale = rsqrtf((kCentres ? summary.squares : summary.value) * fast_inverse(columns) + epsilon);
    Held result;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) result[i] = (held[i] - (kCentres ? summary.value : 0)) * scale;
    if (weight != nullptr) {
      const auto factors = load<kLanes>(weight + column);
      for (int i = 0; i < kLanes; ++i) result[i] *= widen(factors[i]);
    }
    if (bias != nullptr) {
      const auto offsets = load<kLanes>(bias + column);
      for (int i = 0; i < kLanes; ++i) result[i] += widen(offsets[i]);
    }
    store_rounded(sum + row * columns + column, held);
    store_rounded(out + row * columns + column, result);
  }
};

// Under Reduction::kMax: x = out scale, with each row's largest magnitude at 448. With no `out`, only the scales are
// written; with a `shared_scale`, that one is used for every row and none is written.
template <class Form>
struct Quantize {
  static constexpr int kLanes = Form::kLanes;
  using Held = Pack<float, kLanes>;
  const typename Form::Element* x;
  const float* shared_scale;
  Float8* out;
  float* scales;
  int columns;

  DEVICE Held read(i64 row, int column, Held& held) const {
    const auto values = load<kLanes>(x + row * columns + column);
    Held sizes;
    for (int i = 0; i < kLanes; ++i) sizes[i] = fabsf(held[i] = widen(values[i]));
    return sizes;
  }

  DEVICE void write(i64 row, int column, const Held& held, Summary summary) const {
    const float scale = shared_scale != nullptr ? *shared_scale : nan_max(summary.value * (1.0f / 448), 1e-30f);
    if (shared_scale == nullptr && column == 0) scales[row] = scale;
    if (out == nullptr) return;
    const float inverse = 1 / scale;
    Held scaled;
    for (int i = 0; i < kLanes; ++i) scaled[i] = held[i] * inverse;
    store_rounded(out + row * columns + column, scaled);
  }
};
