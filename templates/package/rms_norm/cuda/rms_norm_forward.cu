// y = x / sqrt(mean(x * x) + eps) * (offset + weight), computed in float32.

#include "rms_norm.cuh"

constexpr int kThreads = 128;
constexpr int kMostThreads = 1024;
constexpr int kNarrowPacks = 64;  // a thread holds two packs of a row this narrow, else four

struct RmsNormForward {
  RmsNorm norm;
  Buffer y;
  bool cast_first;
};

// `kCastFirst` settles Llama's variant at compile time, so that it has no branch.
template <typename Format, int kHeld, bool kCastFirst = false>
__global__ void __launch_bounds__(kMostThreads) rms_norm_forward(RmsNormForward args) {
  const RmsNorm& norm = args.norm;
  const int64_t row = block_row(), first = row * (norm.width / Format::kSize);
  const int packs = row < norm.rows ? norm.width / Format::kSize : 0;
  wait_for_inputs();
  const Row<Format, kHeld> x(norm.x, first, packs), weight(norm.weight, 0, packs);

  Floats<1> squares{};
  each_pack<kHeld>(packs, [&](int slot, int column) {
    const auto values = x.at(slot, column);
#pragma unroll
    for (int i = 0; i < Format::kSize; ++i) squares[0] += values[i] * values[i];
  });
  const float rstd = rsqrtf(row_sums(squares)[0] / norm.width + norm.eps);

  each_pack<kHeld>(packs, [&](int slot, int column) {
    auto y = x.at(slot, column);
#pragma unroll
    for (int i = 0; i < Format::kSize; ++i) y[i] *= rstd;
    if (kCastFirst || args.cast_first) y = Format::round_like(norm.x, y);
    y = weighted(norm, y, weight, slot, column);
    Format::store(args.y, first + column, y);
  });
}

Tensor cuda_rms_norm_forward(const Tensor& x, const OptionalTensor& weight, double eps,
                             double offset, bool cast_first) {
  const Call call(x);
  const RmsNorm norm = describe_rms_norm(call, x, weight, eps, offset);
  // As `result_dtype` in reference.py: any two of the three dtypes promote to float32.
  const bool promotes = cast_first && weight && norm.weight.dtype != norm.x.dtype;
  const ScalarType dtype = promotes ? ScalarType::Float : norm.x.dtype;
  Tensor y = call.empty(shape_of(x), dtype);
  const RmsNormForward args{norm, {y.data_ptr(), dtype}, cast_first};

  with_format(norm.width, {norm.x, norm.weight, args.y}, [&](auto format) {
    using Format = decltype(format);
    const int packs = norm.width / Format::kSize;
    const auto launch = [&](void (*kernel)(RmsNormForward), int depth) {
      const dim3 block = row_block(packs, depth, kThreads, kMostThreads);
      call.launch_early(kernel, ceil_div(norm.rows, block.y), block, args);
    };
    if constexpr (Format::kSize == 8) {
      if (cast_first) {
        if (packs <= kNarrowPacks) return launch(rms_norm_forward<Format, 2, true>, 2);
        if (packs <= 4 * kMostThreads) return launch(rms_norm_forward<Format, 4, true>, 4);
      }
    }
    if constexpr (Format::kPacked) {
      if (packs <= kNarrowPacks) return launch(rms_norm_forward<Format, 2>, 2);
      if (packs <= 4 * kMostThreads) return launch(rms_norm_forward<Format, 4>, 4);
    }
    launch(rms_norm_forward<Format, 0>, 4);
  });
  return y;
}

REGISTER_OP(cuda_rms_norm_forward,
            "(Tensor x, Tensor? weight, float eps, float offset, bool cast_first) -> Tensor");

// Torch spends host time on each argument of an op, so Llama's variant has an op with fewer.
Tensor cuda_llama_rms_norm_forward(const Tensor& x, const OptionalTensor& weight, double eps) {
  return cuda_rms_norm_forward(x, weight, eps, 0, true);
}

REGISTER_OP(cuda_llama_rms_norm_forward, "(Tensor x, Tensor? weight, float eps) -> Tensor");
