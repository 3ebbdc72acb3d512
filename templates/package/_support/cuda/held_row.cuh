// A row that is read once and held in registers, `kHeld` packs for each thread. Very wide rows and
// mixed dtypes use `kHeld` = 0: nothing is held, and each pass reads the row from the cache again.
#pragma once

#include "rows.cuh"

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
      // The empty asm stops the compiler from also keeping the unpacked floats in registers.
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
