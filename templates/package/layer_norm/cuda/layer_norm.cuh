// What the forward and backward kernels of LayerNorm share.
#pragma once

#include "held_row.cuh"

struct LayerNorm {
  Buffer x, weight, bias;
  int64_t rows;
  int width;
  float eps, offset;
  bool centered;
};

inline LayerNorm describe_layer_norm(const Call& call, const Tensor& x,
                                     const OptionalTensor& weight, const OptionalTensor& bias,
                                     double eps, bool centered, double offset) {
  const int64_t width = x.dim() ? x.size(x.dim() - 1) : 0;
  STD_TORCH_CHECK(0 < width && width <= (1 << 30), "The norm can't take rows of ", width, ".");
  return {call.buffer(x),    call.buffer(weight, width), call.buffer(bias, width),
          x.numel() / width, static_cast<int>(width),    static_cast<float>(eps),
          static_cast<float>(offset), centered};
}

// The row's mean, or zero if the norm isn't centered.
template <typename Format, int kHeld>
DEVICE float row_center(const LayerNorm& norm, const Row<Format, kHeld>& x, int packs) {
  if (!norm.centered) return 0;
  Floats<1> sum{};
  each_pack<kHeld>(packs, [&](int slot, int column) {
    const auto values = x.at(slot, column);
#pragma unroll
    for (int i = 0; i < Format::kSize; ++i) sum[0] += values[i];
  });
  return row_sums(sum)[0] / norm.width;
}

// Multiplies by `offset + weight`, if there is a weight.
template <typename Format, int kHeld>
DEVICE Floats<Format::kSize> weighted(const LayerNorm& norm, Floats<Format::kSize> values,
                                      const Row<Format, kHeld>& weight, int slot, int column) {
  if (norm.weight.data) {
    const auto scale = weight.at(slot, column);
#pragma unroll
    for (int i = 0; i < Format::kSize; ++i) values[i] *= norm.offset + scale[i];
  }
  return values;
}
