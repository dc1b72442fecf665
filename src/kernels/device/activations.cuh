// Short formulas in float32, good to a few units in the last place.
#pragma once

#include "numbers.cuh"

DEVICE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }

DEVICE float fast_sigmoid(float x) { return fast_inverse(1 + fast_exp2(x * -1.44269504f)); }

// With no branch: a polynomial near zero, where the exponential form would cancel.
DEVICE float fast_tanh(float x) {
  const float s = x * x;
  const float near = x + x * s * (((1.5640179e-02f * s - 5.2230928e-02f) * s + 0.13313517f) * s - 0.33332622f);
  const float far = 1 - 2 * fast_inverse(fast_exp2(x * 2.88539008f) + 1);
  return s < 0.36f ? near : far;
}

// Good to 2^-11 only, for a result that eager PyTorch rounds to half precision.
DEVICE float fast_coarse_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// x * P(Z < x) for a normal Z. The polynomial is log2 P(Z > |x|), fitted to within 2e-8 of the probability.
DEVICE float fast_gelu(float x) {
  const float t = fabsf(x);
  const float p = ((-2.357492e-06f * t + 3.3898395e-05f) * t - 1.6142036e-04f) * t - 1.9326093e-04f;
  const float tail =
      fast_exp2(((((p * t + 7.1317847e-03f) * t - 5.253927e-02f) * t - 0.45919567f) * t - 1.1511064f) * t - 1);
  return x * (x < 0 ? tail : 1 - tail);
}

// x * tanh(log(1 + exp(x))), with one exponential.
DEVICE float fast_mish(float x) {
  const float e = fast_exp(fminf(x, 20));
  const float n = e * (e + 2);
  return x * (n * fast_inverse(n + 2));
}
