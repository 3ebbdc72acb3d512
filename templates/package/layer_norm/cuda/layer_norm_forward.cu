// y = (x - center) / sqrt(variance + eps) * (offset + weight) + bias, computed in float32.

#include "layer_norm.cuh"

constexpr int kThreads = 128;
constexpr int kMostThreads = 1024;
constexpr int kNarrowPacks = 64;  // a thread holds two packs of a row this narrow, else four

struct LayerNormForward {
  LayerNorm norm;
  Buffer y;
  bool cast_first;
};

template <typename Format, int kHeld>
__global__ void __launch_bounds__(kMostThreads) layer_norm_forward(LayerNormForward args) {
  const LayerNorm& norm = args.norm;
  const int64_t row = block_row(), first = row * (norm.width / Format::kSize);
  const int packs = row < norm.rows ? norm.width / Format::kSize : 0;
  wait_for_inputs();
  const Row<Format, kHeld> x(norm.x, first, packs), weight(norm.weight, 0, packs);

  const float center = row_center(norm, x, packs);
  Floats<1> squares{};
  each_pack<kHeld>(packs, [&](int slot, int column) {
    const auto values = x.at(slot, column);
#pragma unroll
    for (int i = 0; i < Format::kSize; ++i) {
      squares[0] += (values[i] - center) * (values[i] - center);
    }
  });
  const float rstd = rsqrtf(row_sums(squares)[0] / norm.width + norm.eps);

  each_pack<kHeld>(packs, [&](int slot, int column) {
    auto y = x.at(slot, column);
#pragma unroll
    for (int i = 0; i < Format::kSize; ++i) y[i] = (y[i] - center) * rstd;
    if (args.cast_first) y = Format::round_like(norm.x, y);
    y = weighted(norm, y, weight, slot, column);
    if (norm.bias.data) {
      const auto bias = Format::unpack(Format::load(norm.bias, column));
#pragma unroll
      for (int i = 0; i < Format::kSize; ++i) y[i] += bias[i];
    }
    Format::store(args.y, first + column, y);
  });
}

Tensor cuda_layer_norm_forward(const Tensor& x, const OptionalTensor& weight,
                               const OptionalTensor& bias, double eps, bool centered, double offset,
                               bool cast_first) {
  const Call call(x);
  const LayerNorm norm = describe_layer_norm(call, x, weight, bias, eps, centered, offset);
  // As `result_dtype` in reference.py: any two of the three dtypes promote to float32.
  const bool promotes = cast_first && weight && norm.weight.dtype != norm.x.dtype;
  const ScalarType dtype = promotes ? ScalarType::Float : norm.x.dtype;
  Tensor y = call.empty(shape_of(x), dtype);
  const LayerNormForward args{norm, {y.data_ptr(), dtype}, cast_first};

  with_format(norm.width, {norm.x, norm.weight, norm.bias, args.y}, [&](auto format) {
    using Format = decltype(format);
    const int packs = norm.width / Format::kSize;
    const auto launch = [&](void (*kernel)(LayerNormForward), int depth) {
      const dim3 block = row_block(packs, depth, kThreads, kMostThreads);
      call.launch_early(kernel, ceil_div(norm.rows, block.y), block, args);
    };
    if constexpr (Format::kPacked) {
      if (packs <= kNarrowPacks) return launch(layer_norm_forward<Format, 2>, 2);
      if (packs <= 4 * kMostThreads) return launch(layer_norm_forward<Format, 4>, 4);
    }
    launch(layer_norm_forward<Format, 0>, 4);
  });
  return y;
}

REGISTER_OP(cuda_layer_norm_forward,
            "(Tensor x, Tensor? weight, Tensor? bias, float eps, bool centered, float offset,"
            " bool cast_first) -> Tensor");
