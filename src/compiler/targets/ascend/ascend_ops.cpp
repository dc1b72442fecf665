#include "compiler/targets/ascend/ascend_ops.h"

#include <algorithm>
#include <array>

namespace kw {

namespace {

struct Formula {
  std::string_view name;
  std::string_view rest;
};

/// Each calls only earlier ones.
constexpr std::array<Formula, 16> kFormulas{{
    {"trunc", "(x):\n    return tl.where(x < 0.0, tl.ceil(x), tl.floor(x))\n"},
    {"round", R"((x):
    """Ties go to the even neighbour."""
    low = tl.floor(x)
    is_odd = tl.floor(low * 0.5) * 2.0 != low
    return tl.where((x - low > 0.5) | ((x - low == 0.5) & is_odd), low + 1.0, low)
)"},
    {"fmod", R"((x, y):
    rest = tl.abs(x) % tl.abs(y)
    return tl.where(x < 0.0, -rest, rest)
)"},
    {"expm1", R"((x):
    p = (((2.4801587e-05 * x + 1.9841270e-04) * x + 1.3888889e-03) * x + 8.3333333e-03) * x + 4.1666667e-02
    return tl.where(tl.abs(x) < 0.5, x + x * x * ((p * x + 0.16666667) * x + 0.5), tl.exp(x) - 1.0)
)"},
    {"log1p", R"((x):
    """The last factor undoes the rounding of 1 + x."""
    u = 1.0 + x
    return tl.where(u == 1.0, x, tl.log(u) * tl.where(u == x, 1.0, x / (u - 1.0)))
)"},
    {"tan", "(x):\n    return tl.sin(x) / tl.cos(x)\n"},
    {"atan", R"((x):
    """A polynomial, after the angle is brought within pi / 8 of a multiple of pi / 4."""
    t = tl.abs(x)
    r = tl.where(t > 2.4142137, -1.0 / t, tl.where(t > 0.41421357, (t - 1.0) / (t + 1.0), t))
    s = r * r
    near = r + r * s * ((((-0.0645905 * s + 0.107462) * s - 0.14264223) * s + 0.1999955) * s - 0.3333333)
    angle = tl.where(t > 2.4142137, near + 1.5707964, tl.where(t > 0.41421357, near + 0.7853982, near))
    return tl.where(x < 0.0, -angle, angle)
)"},
    {"asin", "(x):\n    return npu_atan(x / tl.sqrt((1.0 - x) * (1.0 + x)))\n"},
    {"acos", "(x):\n    return 2.0 * npu_atan(tl.sqrt((1.0 - x) / (1.0 + x)))\n"},
    {"atan2", R"((y, x):
    slope = tl.where(tl.abs(y) == tl.abs(x), tl.where(y == 0.0, 0.0, 1.0), tl.abs(y / x))
    angle = npu_atan(slope)
    angle = tl.where((x < 0.0) | (1.0 / x < 0.0), 3.1415927 - angle, angle)
    return tl.where((y < 0.0) | (1.0 / y < 0.0), -angle, angle)
)"},
    {"sinh", R"((x):
    s = x * x
    near = x + x * s * (((2.7557319e-06 * s + 1.9841270e-04) * s + 8.3333333e-03) * s + 0.16666667)
    return tl.where(s < 1.0, near, 0.5 * (tl.exp(x) - tl.exp(-x)))
)"},
    {"cosh", "(x):\n    return 0.5 * (tl.exp(x) + tl.exp(-x))\n"},
    {"tanh", R"((x):
    """A polynomial near zero, where the exponential form would cancel."""
    s = x * x
    near = x + x * s * (((1.5640179e-02 * s - 5.2230928e-02) * s + 0.13313517) * s - 0.33332622)
    return tl.where(s < 0.36, near, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))
)"},
    {"gelu", "(x):\n    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))\n"},
    {"mish", R"((x):
    e = tl.exp(tl.minimum(x, 20.0))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))
)"},
    {"pow", R"((x, y):
    """With |x| = m * 2**e, the whole part of y * e goes straight to the exponent, so no large logarithm is rounded."""
    a = tl.abs(x)
    e = tl.minimum(tl.maximum(tl.floor(tl.log2(a) + 0.5), -126.0), 126.0)
    m = a * tl.cast(tl.cast(127.0 - e, tl.int32) * 8388608, tl.float32, bitcast=True)
    high = tl.floor(y * 1024.0) * 0.0009765625
    whole = tl.minimum(tl.maximum(tl.floor(high * e + 0.5), -126.0), 126.0)
    scale = tl.cast(tl.cast(127.0 + whole, tl.int32) * 8388608, tl.float32, bitcast=True)
    size = tl.exp2(high * e - whole + (y - high) * e + y * tl.log2(m)) * scale
    size = tl.where(tl.abs(y) < 128.0, size, tl.exp2(y * tl.log2(a)))
    size = tl.where((y == 0.0) | (x == 1.0) | ((a == 1.0) & (y == y)), 1.0, size)
    is_whole = tl.floor(y) == y
    size = tl.where(is_whole & (tl.floor(y * 0.5) * 2.0 != y) & ((x < 0.0) | (1.0 / x < 0.0)), -size, size)
    return tl.where((x < 0.0) & (a * 0.5 != a) & ~is_whole, float("nan"), size)
)"},
}};

}  // namespace

std::string ascend_function(Op op) {
  const std::string name(name_of(op));
  if (op == Op::Exp || op == Op::Sigmoid || op == Op::Sin || op == Op::Cos) return "tl." + name;
  const bool is_spelled =
      std::any_of(kFormulas.begin(), kFormulas.end(), [&](const Formula& formula) { return formula.name == name; });
  return is_spelled ? "npu_" + name : "";
}

std::string ascend_functions(const std::string& code) {
  std::string text;
  for (auto formula = kFormulas.rbegin(); formula != kFormulas.rend(); ++formula) {
    const std::string name = "npu_" + std::string(formula->name);
    if (code.find(name + "(") != std::string::npos || text.find(name + "(") != std::string::npos)
      text.insert(0, "\n\n@triton.jit\ndef " + name + std::string(formula->rest));
  }
  return text;
}

}  // namespace kw
