// The norm's gradients. Each row's statistics are found again, which is free beside reading it.
// Blocks walk down the rows and keep their share of the parameters' gradients. A second kernel adds
// the shares in a fixed order; atomics would differ from run to run.

#include "norm.cuh"

constexpr int kThreads = 512;
constexpr int kHeldPacks = 2;

struct NormBackward {
  Norm norm;
  Buffer dy, dx;
  void *weight_shares, *bias_shares;  // float32, one row a share
};

// A running sum down the columns. In registers it ends as one share for the block; otherwise each
// row of threads adds straight into a share of its own.
template <typename Format, int kHeld>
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

template <typename Format, int kHeld>
__global__ void __launch_bounds__(kThreads, kHeld > 0 ? 1 : 2) norm_backward(NormBackward args) {
  const Norm& norm = args.norm;
  const int stride = norm.width / Format::kSize;
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  const auto packs_in = [&](int64_t row) { return row < norm.rows ? stride : 0; };
  const auto read = [&](Buffer buffer, int64_t row) {
    return Row<Format, kHeld>(buffer, row * stride, packs_in(row));
  };
  wait_for_inputs();
  const auto weight = read(norm.weight, 0);
  ColumnSums<Format, kHeld> dweight(args.weight_shares, stride), dbias(args.bias_shares, stride);
  auto next_x = read(norm.x, block_row()), next_dy = read(args.dy, block_row());

  for (int64_t row = block_row(); row - threadIdx.y < norm.rows; row += step) {
    const auto x = next_x, dy = next_dy;
    next_x = read(norm.x, row + step);  // in flight while this row is worked on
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

struct SumShares {
  const float* shares;
  Buffer total;
  int64_t count;
  int width;
};

// A row of threads for each column.
__global__ void sum_shares(SumShares args) {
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

// The gradients of `x`, and of whichever of `weight` and `bias` there are.
std::vector<Tensor> cuda_norm_backward(const Tensor& dy, const Tensor& x,
                                       const OptionalTensor& weight, const OptionalTensor& bias,
                                       double eps, bool centered, double offset) {
  const Call call(x);
  const Norm norm = describe_norm(call, x, weight, bias, eps, centered, offset);
  std::vector<Tensor> grads{call.empty(shape_of(x), norm.x.dtype)};
  NormBackward args{norm, call.buffer(dy, x.numel()), call.buffer(grads[0]), nullptr, nullptr};

  const auto run = [&](void (*kernel)(NormBackward), int packs, bool held) {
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

    const auto total = [&](const Tensor& parameter, void* from) {
      grads.push_back(call.empty(shape_of(parameter), parameter.scalar_type()));
      const SumShares sum{static_cast<float*>(from), call.buffer(grads.back()), count, norm.width};
      const dim3 columns = row_block(count, 20, 256, 256);
      call.launch_early(sum_shares, ceil_div(norm.width, columns.y), columns, sum);
    };
    if (weight) total(*weight, args.weight_shares);
    if (bias) total(*bias, args.bias_shares);
  };
  with_format(norm.width, {norm.x, norm.weight, args.dy, args.dx}, [&](auto format) {
    using Format = decltype(format);
    const int packs = norm.width / Format::kSize;
    if constexpr (Format::kPacked) {
      const bool fits = packs <= kHeldPacks * kThreads;
      if (fits) return run(norm_backward<Format, kHeldPacks>, packs, true);
    }
    run(norm_backward<Format, 0>, packs, false);
  });
  return grads;
}

REGISTER_OP(cuda_norm_backward,
            "(Tensor dy, Tensor x, Tensor? weight, Tensor? bias, float eps, bool centered,"
            " float offset) -> Tensor[]");
