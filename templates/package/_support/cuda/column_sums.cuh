// A parameter's gradient in two steps. Each block writes its share, a partial sum over its rows. A
// second kernel adds the shares in a fixed order: atomic adds would differ from run to run.
#pragma once

#include "held_row.cuh"

// A running sum for each column. With `kHeld` > 0 it stays in registers, and the block writes one
// share at the end. Otherwise each row of threads adds into its own share in memory.
template <typename Format, int kHeld, int kThreads>
class ColumnSums {
  using Pack = Floats<Format::kSize>;

 public:
  DEVICE ColumnSums(void* shares, int packs) : packs_(packs) {
    if (!shares) return;
    share_ = static_cast<Pack*>(shares) + (kHeld > 0 ? blockIdx.x : block_row()) * packs;
    if constexpr (kHeld == 0) each_pack<0>(packs, [&](int, int column) { share_[column] = {}; });
  }

  DEVICE void add(int slot, int column, Pack values) {
    if constexpr (kHeld > 0) {
      held_[slot] = plus(held_[slot], values);
    } else if (share_) {
      share_[column] = plus(share_[column], values);
    }
  }

  DEVICE void finish() const {
    if constexpr (kHeld > 0) {
      if (!share_) return;
      __shared__ Pack by_thread[kThreads];
      Pack* const mine = by_thread + threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
      for (int slot = 0; slot < kHeld; ++slot) {
        *mine = held_[slot];
        for (int left = blockDim.y; left > 1; left = (left + 1) / 2) {
          __syncthreads();
          if (threadIdx.y < left / 2) *mine = plus(*mine, mine[(left + 1) / 2 * blockDim.x]);
        }
        const int column = threadIdx.x + slot * blockDim.x;
        if (threadIdx.y == 0 && column < packs_) share_[column] = *mine;
        __syncthreads();
      }
    }
  }

 private:
  static DEVICE Pack plus(Pack a, Pack b) {
#pragma unroll
    for (int i = 0; i < Format::kSize; ++i) a[i] += b[i];
    return a;
  }

  int packs_;
  Pack* share_ = nullptr;
  Pack held_[kHeld > 0 ? kHeld : 1] = {};
};

struct SumShares {
  const float* shares;
  Buffer total;
  int64_t count;
  int width;
};

// Each column gets one row of threads.
[[maybe_unused]] static __global__ void sum_shares(SumShares args) {
  const int64_t column = block_row(), count = column < args.width ? args.count : 0;
  wait_for_inputs();
  Floats<1> sum{};
#pragma unroll 8
  for (int64_t share = threadIdx.x; share < count; share += blockDim.x) {
    sum[0] += args.shares[share * args.width + column];
  }
  sum = row_sums(sum);
  if (threadIdx.x == 0 && column < args.width) Mixed<1>::store(args.total, column, sum);
}

// The gradient of `parameter`, from `count` shares.
static inline Tensor add_shares(const Call& call, const Tensor& parameter, const void* shares,
                                int64_t count) {
  Tensor total = call.empty(shape_of(parameter), parameter.scalar_type());
  const int width = parameter.numel();
  const SumShares args{static_cast<const float*>(shares), call.buffer(total), count, width};
  const dim3 columns = row_block(count, 20, 256, 256);
  call.launch_early(sum_shares, ceil_div(width, columns.y), columns, args);
  return total;
}
