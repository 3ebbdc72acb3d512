// What the forward and backward kernels of RMSNorm share.
#pragma once

#include "held_row.cuh"

struct RmsNorm {
  Buffer x, weight;
  int64_t rows;
  int width;
  float eps, offset;
};

inline RmsNorm describe_rms_norm(const Call& call, const Tensor& x, const OptionalTensor& weight,
                                 double eps, double offset) {
  const int64_t width = x.dim() ? x.size(x.dim() - 1) : 0;
  STD_TORCH_CHECK(0 < width && width <= (1 << 30), "The norm can't take rows of ", width, ".");
  return {call.buffer(x),          call.buffer(weight, width), x.numel() / width,
          static_cast<int>(width), static_cast<float>(eps),    static_cast<float>(offset)};
}

// Multiplies by `offset + weight`, if there is a weight.
template <typename Format, int kHeld>
DEVICE Floats<Format::kSize> weighted(const RmsNorm& norm, Floats<Format::kSize> values,
                                      const Row<Format, kHeld>& weight, int slot, int column) {
  if (norm.weight.data) {
    const auto scale = weight.at(slot, column);
#pragma unroll
    for (int i = 0; i < Format::kSize; ++i) values[i] *= norm.offset + scale[i];
  }
  return values;
}
