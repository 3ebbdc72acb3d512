// The gradients of LayerNorm. Each row's statistics are recomputed, which costs little next to
// reading the row. Each block loops over rows, and keeps partial sums for column_sums.cuh to add.

#include "column_sums.cuh"
#include "layer_norm.cuh"

constexpr int kThreads = 512;
constexpr int kHeldPacks = 2;

struct LayerNormBackward {
  LayerNorm norm;
  Buffer dy, dx;
  void *weight_shares, *bias_shares;  // float32, with one row for each partial sum
};

template <typename Format, int kHeld>
__global__ void __launch_bounds__(kThreads, kHeld > 0 ? 1 : 2)
    layer_norm_backward(LayerNormBackward args) {
  const LayerNorm& norm = args.norm;
  const int stride = norm.width / Format::kSize;
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  const auto packs_in = [&](int64_t row) { return row < norm.rows ? stride : 0; };
  const auto read = [&](Buffer buffer, int64_t row) {
    return Row<Format, kHeld>(buffer, row * stride, packs_in(row));
  };
  wait_for_inputs();
  const auto weight = read(norm.weight, 0);
  ColumnSums<Format, kHeld, kThreads> dweight(args.weight_shares, stride);
  ColumnSums<Format, kHeld, kThreads> dbias(args.bias_shares, stride);
  auto next_x = read(norm.x, block_row()), next_dy = read(args.dy, block_row());

  for (int64_t row = block_row(); row - threadIdx.y < norm.rows; row += step) {
    const auto x = next_x, dy = next_dy;
    next_x = read(norm.x, row + step);  // loads while this row is being computed
    next_dy = read(args.dy, row + step);
    const int packs = packs_in(row);

    const float center = row_center(norm, x, packs);
    Floats<3> sums{};
    each_pack<kHeld>(packs, [&](int slot, int column) {
      const auto values = x.at(slot, column);
      const auto dunit = weighted(norm, dy.at(slot, column), weight, slot, column);
#pragma unroll
      for (int i = 0; i < Format::kSize; ++i) {
        sums[0] += (values[i] - center) * (values[i] - center);
        sums[1] += (values[i] - center) * dunit[i];
        sums[2] += dunit[i];
      }
    });
    sums = row_sums(sums);
    const float rstd = rsqrtf(sums[0] / norm.width + norm.eps);
    const float along_unit = sums[1] / norm.width * rstd;
    const float mean_dunit = norm.centered ? sums[2] / norm.width : 0;

    each_pack<kHeld>(packs, [&](int slot, int column) {
      const auto values = x.at(slot, column), upstream = dy.at(slot, column);
      auto dx = weighted(norm, upstream, weight, slot, column);
      Floats<Format::kSize> dscale;
#pragma unroll
      for (int i = 0; i < Format::kSize; ++i) {
        const float unit = (values[i] - center) * rstd;
        dx[i] = (dx[i] - unit * along_unit - mean_dunit) * rstd;
        dscale[i] = upstream[i] * unit;
      }
      Format::store(args.dx, row * stride + column, dx);
      dweight.add(slot, column, dscale);
      dbias.add(slot, column, upstream);
    });
  }
  dweight.finish();
  dbias.finish();
}

// The gradients of `x`, and of whichever of `weight` and `bias` there are.
std::vector<Tensor> cuda_layer_norm_backward(const Tensor& dy, const Tensor& x,
                                             const OptionalTensor& weight,
                                             const OptionalTensor& bias, double eps, bool centered,
                                             double offset) {
  const Call call(x);
  const LayerNorm norm = describe_layer_norm(call, x, weight, bias, eps, centered, offset);
  std::vector<Tensor> grads{call.empty(shape_of(x), norm.x.dtype)};
  LayerNormBackward args{norm, call.buffer(dy, x.numel()), call.buffer(grads[0])};

  const auto run = [&](void (*kernel)(LayerNormBackward), int packs, bool held) {
    const dim3 block = row_block(packs, kHeldPacks, kThreads, kThreads);
    const int64_t resident = call.processors() * (held ? 1 : 2);
    const int64_t blocks = std::min(ceil_div(norm.rows, block.y), resident);
    const int64_t count = held ? blocks : blocks * block.y;
    const int64_t parameters = weight.has_value() + bias.has_value();
    const Tensor shares = call.empty({parameters, count, norm.width}, ScalarType::Float);
    float* const first = static_cast<float*>(shares.data_ptr());
    if (weight) args.weight_shares = first;
    if (bias) args.bias_shares = first + (parameters - 1) * count * norm.width;
    call.launch_early(kernel, blocks, block, args);

    if (weight) grads.push_back(add_shares(call, *weight, args.weight_shares, count));
    if (bias) grads.push_back(add_shares(call, *bias, args.bias_shares, count));
  };
  with_format(norm.width, {norm.x, norm.weight, args.dy, args.dx}, [&](auto format) {
    using Format = decltype(format);
    const int packs = norm.width / Format::kSize;
    if constexpr (Format::kPacked) {
      const bool fits = packs <= kHeldPacks * kThreads;
      if (fits) return run(layer_norm_backward<Format, kHeldPacks>, packs, true);
    }
    run(layer_norm_backward<Format, 0>, packs, false);
  });
  return grads;
}

REGISTER_OP(cuda_layer_norm_backward,
            "(Tensor dy, Tensor x, Tensor? weight, Tensor? bias, float eps, bool centered,"
            " float offset) -> Tensor[]");
