// The gradients of RMSNorm. Each row's statistics are recomputed, which costs little next to
// reading the row. Each block loops over rows, and keeps partial sums for column_sums.cuh to add.

#include "column_sums.cuh"
#include "rms_norm.cuh"

constexpr int kThreads = 512;
constexpr int kHeldPacks = 2;

struct RmsNormBackward {
  RmsNorm norm;
  Buffer dy, dx;
  void* weight_shares;  // float32, with one row for each partial sum
};

template <typename Format, int kHeld>
__global__ void __launch_bounds__(kThreads, kHeld > 0 ? 1 : 2)
    rms_norm_backward(RmsNormBackward args) {
  const RmsNorm& norm = args.norm;
  const int stride = norm.width / Format::kSize;
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  const auto packs_in = [&](int64_t row) { return row < norm.rows ? stride : 0; };
  const auto read = [&](Buffer buffer, int64_t row) {
    return Row<Format, kHeld>(buffer, row * stride, packs_in(row));
  };
  wait_for_inputs();
  const auto weight = read(norm.weight, 0);
  ColumnSums<Format, kHeld, kThreads> dweight(args.weight_shares, stride);
  auto next_x = read(norm.x, block_row()), next_dy = read(args.dy, block_row());

  for (int64_t row = block_row(); row - threadIdx.y < norm.rows; row += step) {
    const auto x = next_x, dy = next_dy;
    next_x = read(norm.x, row + step);  // loads while this row is being computed
    next_dy = read(args.dy, row + step);
    const int packs = packs_in(row);

    Floats<2> sums{};
    each_pack<kHeld>(packs, [&](int slot, int column) {
      const auto values = x.at(slot, column);
      const auto dunit = weighted(norm, dy.at(slot, column), weight, slot, column);
#pragma unroll
      for (int i = 0; i < Format::kSize; ++i) {
        sums[0] += values[i] * values[i];
        sums[1] += values[i] * dunit[i];
      }
    });
    sums = row_sums(sums);
    const float rstd = rsqrtf(sums[0] / norm.width + norm.eps);
    const float along_unit = sums[1] / norm.width * rstd;

    each_pack<kHeld>(packs, [&](int slot, int column) {
      const auto values = x.at(slot, column), upstream = dy.at(slot, column);
      auto dx = weighted(norm, upstream, weight, slot, column);
      Floats<Format::kSize> dscale;
#pragma unroll
      for (int i = 0; i < Format::kSize; ++i) {
        const float unit = values[i] * rstd;
        dx[i] = (dx[i] - unit * along_unit) * rstd;
        dscale[i] = upstream[i] * unit;
      }
      Format::store(args.dx, row * stride + column, dx);
      dweight.add(slot, column, dscale);
    });
  }
  dweight.finish();
}

// The gradients of `x`, and of `weight` if there is one.
std::vector<Tensor> cuda_rms_norm_backward(const Tensor& dy, const Tensor& x,
                                           const OptionalTensor& weight, double eps,
                                           double offset) {
  const Call call(x);
  const RmsNorm norm = describe_rms_norm(call, x, weight, eps, offset);
  std::vector<Tensor> grads{call.empty(shape_of(x), norm.x.dtype)};
  RmsNormBackward args{norm, call.buffer(dy, x.numel()), call.buffer(grads[0]), nullptr};

  const auto run = [&](void (*kernel)(RmsNormBackward), int packs, bool held) {
    const dim3 block = row_block(packs, kHeldPacks, kThreads, kThreads);
    const int64_t resident = call.processors() * (held ? 1 : 2);
    const int64_t blocks = std::min(ceil_div(norm.rows, block.y), resident);
    const int64_t count = held ? blocks : blocks * block.y;
    const Tensor shares = call.empty({weight ? count : 0, norm.width}, ScalarType::Float);
    if (weight) args.weight_shares = shares.data_ptr();
    call.launch_early(kernel, blocks, block, args);

    if (weight) grads.push_back(add_shares(call, *weight, args.weight_shares, count));
  };
  with_format(norm.width, {norm.x, norm.weight, args.dy, args.dx}, [&](auto format) {
    using Format = decltype(format);
    const int packs = norm.width / Format::kSize;
    if constexpr (Format::kPacked) {
      const bool fits = packs <= kHeldPacks * kThreads;
      if (fits) return run(rms_norm_backward<Format, kHeldPacks>, packs, true);
    }
    run(rms_norm_backward<Format, 0>, packs, false);
  });
  return grads;
}

REGISTER_OP(cuda_rms_norm_backward,
            "(Tensor dy, Tensor x, Tensor? weight, float eps, float offset) -> Tensor[]");
