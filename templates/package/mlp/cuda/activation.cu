// y = activation(gate) * up, computed in float32. A thread takes one pack of y.

#include "activation.cuh"

constexpr int kThreads = 256;

struct Gating {
  Buffer gate, up;
  Buffer y;  // the backward pass reads its gradient from here
  Buffer dgate, dup;
  int64_t count, width;  // of y
  Activation activation;
  bool gated;  // gate and up are the two halves of each row of one tensor
};

// The positions of the gate and up values for pack `at` of y.
struct Sources {
  int64_t gate, up;
};

template <typename Format>
DEVICE Sources locate(const Gating& args, int64_t at) {
  if (!args.gated) return {at, at};
  const int64_t packs = args.width / Format::kSize, gate = at + at / packs * packs;
  return {gate, gate + packs};
}

template <typename Format>
__global__ void __launch_bounds__(kThreads) activation_forward(Gating args) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_inputs();
  if (at * Format::kSize >= args.count) return;
  const Sources from = locate<Format>(args, at);
  const auto gate = Format::load(args.gate, from.gate);
  const auto raw_up = args.up.data ? Format::load(args.up, from.up) : typename Format::Raw{};

  auto y = activate(args.activation, Format::unpack(gate)).value;
  if (args.up.data) {
    const auto up = Format::unpack(raw_up);
#pragma unroll
    for (int i = 0; i < Format::kSize; ++i) y[i] *= up[i];
  }
  Format::store(args.y, at, y);
}

template <typename Format>
__global__ void __launch_bounds__(kThreads) activation_backward(Gating args) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_inputs();
  if (at * Format::kSize >= args.count) return;
  const Sources from = locate<Format>(args, at);
  const auto gate = Format::load(args.gate, from.gate), raw_dy = Format::load(args.y, at);
  const auto raw_up = args.up.data ? Format::load(args.up, from.up) : typename Format::Raw{};

  const auto activated = activate(args.activation, Format::unpack(gate));
  const auto dy = Format::unpack(raw_dy), up = Format::unpack(raw_up);
  Floats<Format::kSize> dgate, dup;
#pragma unroll
  for (int i = 0; i < Format::kSize; ++i) {
    dgate[i] = dy[i] * activated.slope[i] * (args.up.data ? up[i] : 1.0f);
    dup[i] = dy[i] * activated.value[i];
  }
  Format::store(args.dgate, from.gate, dgate);
  if (args.up.data) Format::store(args.dup, from.up, dup);
}

static Gating describe(const Call& call, const Tensor& x, const OptionalTensor& up,
                       int64_t activation, bool gated) {
  const int64_t columns = x.dim() ? x.size(x.dim() - 1) : 1;
  STD_TORCH_CHECK(!gated || (columns % 2 == 0 && !up), "Expected two halves in x, and no up.");
  Gating args{};
  args.gate = call.buffer(x);
  args.up = gated ? args.gate : call.buffer(up, x.numel());
  args.count = gated ? x.numel() / 2 : x.numel();
  args.width = gated ? columns / 2 : args.count;  // without halves, treat it as one row
  args.activation = activation_from(activation);
  args.gated = gated;
  return args;
}

Tensor cuda_activation_forward(const Tensor& x, const OptionalTensor& up, int64_t activation,
                               bool gated) {
  const Call call(x);
  Gating args = describe(call, x, up, activation, gated);
  Shape shape = shape_of(x);
  if (gated) shape.back() /= 2;
  Tensor y = call.empty(shape, args.gate.dtype);
  args.y = call.buffer(y);
  with_format(args.width, {args.gate, args.up, args.y}, [&](auto format) {
    using Format = decltype(format);
    const int64_t blocks = ceil_div(args.count, kThreads * Format::kSize);
    call.launch_early(activation_forward<Format>, blocks, kThreads, args);
  });
  return y;
}

// The gradients of `x`, and of `up` if it is a tensor of its own.
std::vector<Tensor> cuda_activation_backward(const Tensor& dy, const Tensor& x,
                                             const OptionalTensor& up, int64_t activation,
                                             bool gated) {
  const Call call(x);
  Gating args = describe(call, x, up, activation, gated);
  std::vector<Tensor> grads{call.empty(shape_of(x), args.gate.dtype)};
  if (up) grads.push_back(call.empty(shape_of(*up), args.up.dtype));
  args.y = call.buffer(dy, args.count);
  args.dgate = call.buffer(grads.front());
  args.dup = call.buffer(grads.back());
  with_format(args.width, {args.gate, args.up, args.y, args.dgate, args.dup}, [&](auto format) {
    using Format = decltype(format);
    const int64_t blocks = ceil_div(args.count, kThreads * Format::kSize);
    call.launch_early(activation_backward<Format>, blocks, kThreads, args);
  });
  return grads;
}

REGISTER_OP(cuda_activation_forward,
            "(Tensor x, Tensor? up, int activation, bool gated) -> Tensor");
REGISTER_OP(cuda_activation_backward,
            "(Tensor dy, Tensor x, Tensor? up, int activation, bool gated) -> Tensor[]");
