// The activations, with their derivatives. The compiler drops a slope where it is unused.
#pragma once

#include "launch.cuh"

// In the order of `ACTIVATION_CODES` in mlp/codes.py.
enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu, kRelu2, kCount };

inline Activation activation_from(int64_t code) {
  const bool known = 0 <= code && code < static_cast<int64_t>(Activation::kCount);
  STD_TORCH_CHECK(known, "There is no activation ", code, ".");
  return static_cast<Activation>(code);
}

template <int N>
struct Activated {
  Floats<N> value, slope;
};

// `x * sigmoid(u)`, where `du` is the derivative of u.
DEVICE float2 sigmoid_gate(float x, float u, float du) {
  const float small = __expf(-fabsf(u)), large = __fdividef(1.0f, 1.0f + small);
  const float share = u >= 0 ? large : small * large;
  return {x * share, share + x * du * (small * large * large)};  // `1 - share` would cancel
}

template <int N>
DEVICE Activated<N> activate(Activation activation, Floats<N> gate) {
  Activated<N> result;
  const auto each = [&](auto value_and_slope) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float2 both = value_and_slope(gate[i]);
      result.value[i] = both.x;
      result.slope[i] = both.y;
    }
  };
  switch (activation) {
    case Activation::kSilu:
      each([](float x) { return sigmoid_gate(x, x, 1.0f); });
      break;
    case Activation::kGelu:
      each([](float x) {
        const float share = 0.5f + 0.5f * erff(x * 0.70710678f);
        return float2{x * share, share + x * 0.39894228f * __expf(-0.5f * x * x)};
      });
      break;
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      each([](float x) {
        return sigmoid_gate(x, 1.59576912f * x * (1.0f + 0.044715f * x * x),
                            1.59576912f * (1.0f + 0.134145f * x * x));
      });
      break;
    case Activation::kQuickGelu:
      each([](float x) { return sigmoid_gate(x, 1.702f * x, 1.702f); });
      break;
    case Activation::kRelu:  // tested this way round, a NaN passes through
      each([](float x) { return x <= 0 ? float2{0, 0} : float2{x, 1}; });
      break;
    case Activation::kRelu2:
      each([](float x) { return x <= 0 ? float2{0, 0} : float2{x * x, 2 * x}; });
      break;
    default:
      each([](float x) { return float2{x, 1}; });
  }
  return result;
}
