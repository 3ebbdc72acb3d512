// An elementwise op, computed in float32. Each thread loads 16 bytes if the buffers are aligned.

#include "launch.cuh"

namespace starter_kernels {

constexpr int kThreads = 256;

DEVICE float value(float x) {
  return x;  // your maths goes here
}

DEVICE float slope(float x) {
  return 1.0f;  // and its derivative here
}

struct Args {
  Buffer x, dy, result;
  int64_t count;
};

template <typename Format, bool kBackward>
__global__ void starter_elements(Args args) {
  const int64_t pack = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (pack * Format::kSize >= args.count) return;
  auto values = Format::unpack(Format::load(args.x, pack));
  const auto dy = kBackward ? Format::unpack(Format::load(args.dy, pack)) : values;
#pragma unroll
  for (int i = 0; i < Format::kSize; ++i) {
    values[i] = kBackward ? dy[i] * slope(values[i]) : value(values[i]);
  }
  Format::store(args.result, pack, values);
}

template <bool kBackward>
Tensor run(const Tensor& x, const OptionalTensor& dy) {
  const Call call(x);
  const Buffer input = call.buffer(x);
  Tensor result = call.empty(shape_of(x), input.dtype);
  const Args args{input, call.buffer(dy, x.numel()), call.buffer(result), x.numel()};
  with_format(args.count, {args.x, args.dy, args.result}, [&](auto format) {
    using Format = decltype(format);
    const int64_t blocks = ceil_div(args.count, kThreads * Format::kSize);
    call.launch(starter_elements<Format, kBackward>, blocks, kThreads, args);
  });
  return result;
}

Tensor cuda_starter_forward(const Tensor& x) { return run<false>(x, std::nullopt); }
Tensor cuda_starter_backward(const Tensor& dy, const Tensor& x) { return run<true>(x, dy); }

REGISTER_OP(cuda_starter_forward, "(Tensor x) -> Tensor");
REGISTER_OP(cuda_starter_backward, "(Tensor dy, Tensor x) -> Tensor");

}  // namespace starter_kernels
