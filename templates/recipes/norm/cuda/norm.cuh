// What the norm's two passes share. A row is read once and held in registers, `kHeld` packs to a
// thread. With `kHeld` 0, for very wide rows and mixed formats, each step reads it from the cache.
#pragma once

#include "rows.cuh"

struct Norm {
  Buffer x, weight, bias;
  int64_t rows;
  int width;
  float eps, offset;
  bool centered;
};

inline Norm describe_norm(const Call& call, const Tensor& x, const OptionalTensor& weight,
                          const OptionalTensor& bias, double eps, bool centered, double offset) {
  const int64_t width = x.dim() ? x.size(x.dim() - 1) : 0;
  STD_TORCH_CHECK(0 < width && width <= (1 << 30), "The norm can't take rows of ", width, ".");
  return {call.buffer(x),    call.buffer(weight, width), call.buffer(bias, width),
          x.numel() / width, static_cast<int>(width),    static_cast<float>(eps),
          static_cast<float>(offset), centered};
}

// Calls `visit(slot, column)` for this thread's share of a row's packs.
template <int kHeld, typename Visit>
DEVICE void each_pack(int packs, Visit visit) {
  if constexpr (kHeld > 0) {
#pragma unroll
    for (int slot = 0; slot < kHeld; ++slot) {
      const int column = threadIdx.x + slot * blockDim.x;
      if (column < packs) visit(slot, column);
    }
  } else {
#pragma unroll 1
    for (int column = threadIdx.x; column < packs; column += blockDim.x) visit(0, column);
  }
}

// This thread's share of the row that starts at pack `first`.
template <typename Format, int kHeld>
class Row {
 public:
  DEVICE Row(Buffer buffer, int64_t first, int packs) : buffer_(buffer), first_(first) {
    if constexpr (kHeld > 0) {
      each_pack<kHeld>(buffer.data ? packs : 0, [&](int slot, int column) {
        held_[slot] = Format::load(buffer, first + column);
      });
    }
  }

  DEVICE Floats<Format::kSize> at(int slot, int column) const {
    if constexpr (kHeld > 0) {
      // Hides that it is the same pack each time, or the compiler would hold its floats as well.
      uint4 raw = held_[slot];
      asm volatile("" : "+r"(raw.x), "+r"(raw.y), "+r"(raw.z), "+r"(raw.w));
      return Format::unpack(raw);
    } else {
      return Format::unpack(Format::load(buffer_, first_ + column));
    }
  }

 private:
  Buffer buffer_;
  int64_t first_;
  typename Format::Raw held_[kHeld > 0 ? kHeld : 1] = {};
};

// What is subtracted from the row: its mean for LayerNorm, and nothing for RMSNorm.
template <typename Format, int kHeld>
DEVICE float row_center(const Norm& norm, const Row<Format, kHeld>& x, int packs) {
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
DEVICE Floats<Format::kSize> weighted(const Norm& norm, Floats<Format::kSize> values,
                                      const Row<Format, kHeld>& weight, int slot, int column) {
  if (norm.weight.data) {
    const auto scale = weight.at(slot, column);
#pragma unroll
    for (int i = 0; i < Format::kSize; ++i) values[i] *= norm.offset + scale[i];
  }
  return values;
}
