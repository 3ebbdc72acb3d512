// Blocks that work on rows: `threadIdx.x` runs along a row, and `threadIdx.y` picks the row.
#pragma once

#include "launch.cuh"

// A block of about `threads` threads. Each takes `depth` packs of a row, or more if the row would
// need over `most` threads. A row's thread count is a power of two up to 32, or a multiple of 32.
inline dim3 row_block(int64_t packs, int depth, int threads, int most) {
  const int64_t wanted = std::min<int64_t>(ceil_div(packs, depth), most);
  int along = 1;
  while (along < wanted) along += std::min(along, 32);
  return dim3(along, std::max(1, threads / along));
}

DEVICE int64_t block_row() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

// Sums each value over a row's threads, and gives each the result. The whole block must call it.
template <int N>
DEVICE Floats<N> row_sums(Floats<N> sums) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance >= blockDim.x) continue;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += __shfl_xor_sync(0xffffffff, sums[i], distance);
  }
  if (blockDim.x <= 32) return sums;

  __shared__ Floats<N> by_warp[32];
  const int warps = blockDim.x / 32, first = threadIdx.y * warps;
  __syncthreads();  // the call before may still be reading
  if (threadIdx.x % 32 == 0) by_warp[first + threadIdx.x / 32] = sums;
  __syncthreads();
  sums = by_warp[first];
  for (int warp = 1; warp < warps; ++warp) {
    const Floats<N> more = by_warp[first + warp];
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += more[i];
  }
  return sums;
}
