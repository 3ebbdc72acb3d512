// y = activation(x @ gate.T) * (x @ up.T) for a few tokens, where reading the weights takes all the
// time. Weight rows go in pairs: a gate row with its up row, or without a gate, two adjacent rows.

#include "activation.cuh"
#include "rows.cuh"
#include "tensor_core.cuh"

constexpr int kRowThreads = 256;
constexpr int kRowPairs = 2;  // pairs of weight rows for each thread
constexpr int kDepth = 2;     // packs of each weight row that a thread has in flight
constexpr int kTileTokens = 16;
constexpr int kTileWarps = 16;
[[maybe_unused]] constexpr int kPrefetchPacks = 512;  // of each weight row, from Hopper on
[[maybe_unused]] constexpr int kMostPrefetched = 1 << 21;  // packs; beyond this it is slower

struct Projection {
  Buffer x, weight, bias, scale, y;
  int64_t tokens;
  int weight_rows, width, pairs;
  float eps, offset;
  Activation activation;
  bool gated;
};

// A row past the end is clamped to the last one, so it is safe to read. `finish` drops its sums.
DEVICE int64_t weight_row(const Projection& args, int pair, int side) {
  return min(args.gated ? pair + side * args.pairs : 2 * pair + side, args.weight_rows - 1);
}

// Prefetches a weight row into L2. That changes no value, so it needn't wait for the inputs.
DEVICE void prefetch(const Projection& args, int64_t row, int packs) {
#if __CUDA_ARCH__ >= 900
  if (int64_t{args.weight_rows} * packs > kMostPrefetched) return;
  const uint4* first = static_cast<const uint4*>(args.weight.data) + row * packs;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(first)),
               "r"(16 * min(packs, kPrefetchPacks)));
#endif
}

DEVICE void finish(const Projection& args, int token, int pair, Floats<2> sums) {
  if (token >= args.tokens || pair >= args.pairs) return;
  if (args.bias.data) {
    sums[0] += Mixed<1>::load(args.bias, weight_row(args, pair, 0))[0];
    sums[1] += Mixed<1>::load(args.bias, weight_row(args, pair, 1))[0];
  }
  const Floats<2> y = activate(args.activation, sums).value;
  if (args.gated) {
    return Mixed<1>::store(args.y, int64_t{token} * args.pairs + pair, {y[0] * sums[1]});
  }
  const int64_t at = int64_t{token} * args.weight_rows + 2 * pair;
  Mixed<1>::store(args.y, at, {y[0]});
  if (2 * pair + 1 < args.weight_rows) Mixed<1>::store(args.y, at + 1, {y[1]});
}

// One token. With a scale, this includes RMSNorm of x, which rescales the finished sums.
template <typename Format>
__global__ void __launch_bounds__(kRowThreads, 4) project_row(Projection args) {
  using Raw = typename Format::Raw;
  constexpr int kRows = 2 * kRowPairs;
  constexpr int kLoads = Format::kPacked ? kDepth : 1;  // more takes minutes to compile
  const int packs = args.width / Format::kSize, first_pair = block_row() * kRowPairs;
  const auto row = [&](int r) { return weight_row(args, first_pair + r / 2, r % 2); };
  if (Format::kPacked && threadIdx.x < kRows) prefetch(args, row(threadIdx.x), packs);
  wait_for_inputs();

  Floats<kRows + 1> sums{};  // the last one sums the squares of x
#pragma unroll 1
  for (int first = threadIdx.x; first < packs; first += kLoads * blockDim.x) {
    Raw weights[kLoads][kRows] = {}, xs[kLoads] = {}, scales[kLoads] = {};
#pragma unroll
    for (int d = 0; d < kLoads; ++d) {
      const int column = first + d * blockDim.x;
      if (column >= packs) continue;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        weights[d][r] = Format::load(args.weight, row(r) * packs + column);
      }
      xs[d] = Format::load(args.x, column);
      if (args.scale.data) scales[d] = Format::load(args.scale, column);
    }
#pragma unroll
    for (int d = 0; d < kLoads; ++d) {
      auto x = Format::unpack(xs[d]);
      const auto scale = Format::unpack(scales[d]);
#pragma unroll
      for (int i = 0; i < Format::kSize; ++i) {
        sums[kRows] += x[i] * x[i];
        x[i] *= args.offset + scale[i];
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const auto weight = Format::unpack(weights[d][r]);
#pragma unroll
        for (int i = 0; i < Format::kSize; ++i) sums[r] += x[i] * weight[i];
      }
    }
  }

  sums = row_sums(sums);
  if (threadIdx.x > 0) return;
  const float rstd = args.scale.data ? rsqrtf(sums[kRows] / args.width + args.eps) : 1.0f;
#pragma unroll
  for (int p = 0; p < kRowPairs; ++p) {
    finish(args, 0, first_pair + p, {sums[2 * p] * rstd, sums[2 * p + 1] * rstd});
  }
}

// Up to 16 tokens of 16 bits. A block takes eight pairs, and its warps split the width. A sum's
// order doesn't matter, so packs go from memory to the tensor cores without a shuffle.
template <typename Pair>
__global__ void __launch_bounds__(32 * kTileWarps, 2) project_tile(Projection args) {
  using Format = Packed<Pair>;
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
  const int packs = args.width / Format::kSize, pair = 8 * blockIdx.x + g;
  if (threadIdx.y == 0 && t < 2) prefetch(args, weight_row(args, pair, t), packs);
  wait_for_inputs();

  Floats<4> sums[2] = {};  // for eight tokens each
#pragma unroll 1
  for (int first = 4 * kDepth * threadIdx.y; first < packs; first += 4 * kDepth * blockDim.y) {
    uint4 weights[kDepth][2] = {}, xs[kDepth][2] = {};
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const int column = first + 4 * d + t;
      if (column >= packs) continue;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int64_t token = 8 * i + g;
        weights[d][i] = Format::load(args.weight, weight_row(args, pair, i) * packs + column);
        if (token < args.tokens) xs[d][i] = Format::load(args.x, token * packs + column);
      }
    }
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 upper = weights[d][0], lower = weights[d][1], x = xs[d][i];
        multiply_add<Pair>(sums[i], {upper.x, upper.y}, {lower.x, lower.y}, {x.x, x.y});
        multiply_add<Pair>(sums[i], {upper.z, upper.w}, {lower.z, lower.w}, {x.z, x.w});
      }
    }
  }

  __shared__ Floats<4> by_warp[kTileWarps][2][32];
  by_warp[threadIdx.y][0][threadIdx.x] = sums[0];
  by_warp[threadIdx.y][1][threadIdx.x] = sums[1];
  __syncthreads();
  if (threadIdx.y >= 4) return;
  const int eight = threadIdx.y / 2, odd = threadIdx.y % 2;
  Floats<2> total{};
  for (int warp = 0; warp < blockDim.y; ++warp) {
    total[0] += by_warp[warp][eight][threadIdx.x][odd];
    total[1] += by_warp[warp][eight][threadIdx.x][2 + odd];
  }
  finish(args, 8 * eight + 2 * t + odd, pair, total);
}

Tensor cuda_projection(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                       int64_t activation, bool gated, const OptionalTensor& scale, double eps,
                       double offset) {
  const Call call(x);
  Shape shape = shape_of(x);
  STD_TORCH_CHECK(weight.dim() == 2 && x.dim() > 0 && shape.back() == weight.size(1),
                  "Expected a weight with a column for each of x's.");
  const int64_t rows = weight.size(0), width = shape.back();
  STD_TORCH_CHECK(width > 0 && std::max(rows, width) <= (1 << 30) && !(gated && rows % 2),
                  "The projection can't take a weight of ", rows, " x ", width, ".");
  Projection args{call.buffer(x), call.buffer(weight), call.buffer(bias, rows),
                  call.buffer(scale, width)};
  shape.back() = gated ? rows / 2 : rows;
  Tensor y = call.empty(shape, args.x.dtype);
  args.y = {y.data_ptr(), args.x.dtype};
  args.tokens = x.numel() / width;
  args.weight_rows = rows;
  args.width = width;
  args.pairs = ceil_div(rows, 2);
  args.eps = eps;
  args.offset = scale ? offset : 1;  // an absent scale reads as zeros
  args.activation = activation_from(activation);
  args.gated = gated;

  with_format(width, {args.x, args.weight, args.scale}, [&](auto format) {
    using Format = decltype(format);
    if (args.tokens == 1) {
      const dim3 block = row_block(width / Format::kSize, kDepth, kRowThreads / 2, kRowThreads);
      const int64_t blocks = ceil_div(args.pairs, kRowPairs * block.y);
      return call.launch_early(project_row<Format>, blocks, block, args);
    }
    STD_TORCH_CHECK(Format::kSize == 8 && args.tokens <= kTileTokens && !scale,
                    "Expected one token, or up to 16 aligned ones of 16 bits with no scale.");
    const int64_t blocks = ceil_div(args.pairs, 8);
    const dim3 block(32, blocks <= 2 * call.processors() ? kTileWarps : kTileWarps / 2);
    const bool half = args.x.dtype == ScalarType::Half;
    void (*kernel)(Projection) = project_tile<__nv_bfloat162>;
    if (half) kernel = project_tile<__half2>;
    call.launch_early(kernel, blocks, block, args);
  });
  return y;
}

REGISTER_OP(cuda_projection,
            "(Tensor x, Tensor weight, Tensor? bias, int activation, bool gated, Tensor? scale,"
            " float eps, float offset) -> Tensor");
