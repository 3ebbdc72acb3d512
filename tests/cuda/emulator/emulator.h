// Enough of CUDA to run the kernels' own source on a CPU, over CPU tensors. Each thread is a fiber.
// A warp runs alone until it meets a barrier, so a missing barrier gives a wrong result every time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>
#include <torch/csrc/stable/c/shim.h>
#include <ucontext.h>

#include <algorithm>
#include <functional>
#include <stdexcept>

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace emulator {

enum class State { kAtWarpStep, kAtBarrier, kDone };

struct Fiber {
  ucontext_t context;
  State state;
  int steps;
  alignas(16) char stack[1 << 15];
};

inline Fiber fibers[1024];
inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline int current;

inline void pause(State state) {
  fibers[current].state = state;
  swapcontext(&fibers[current].context, &scheduler);
}

// Every lane's value. Two tables in turn, because a lane may be a step ahead of its neighbour.
template <typename T>
const T* gather(T value) {
  static T tables[2][32];
  T* table = tables[fibers[current].steps++ % 2];
  table[current % 32] = value;
  pause(State::kAtWarpStep);
  return table;
}

// False once the warp has finished.
inline bool run_to_barrier(int first) {
  int stepping = 0, waiting = 0;
  do {
    stepping = waiting = 0;
    for (current = first; current < first + 32; ++current) {
      Fiber& fiber = fibers[current];
      if (fiber.state == State::kDone) continue;
      threadIdx = {current % blockDim.x, current / blockDim.x, 0};
      swapcontext(&scheduler, &fiber.context);
      stepping += fiber.state == State::kAtWarpStep;
      waiting += fiber.state == State::kAtBarrier;
    }
    if (stepping % 32) throw std::runtime_error("Only part of a warp reached a shuffle.");
  } while (stepping);
  return waiting;
}

inline void run_block(int threads) {
  for (int i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = fiber.stack;
    fiber.context.uc_stack.ss_size = sizeof fiber.stack;
    fiber.state = State::kAtBarrier;
    fiber.steps = 0;
    makecontext(&fiber.context, [] { kernel(), pause(State::kDone); }, 0);
  }
  for (bool running = true; running;) {
    running = false;
    for (int first = 0; first < threads; first += 32) running |= run_to_barrier(first);
  }
}

template <typename Args>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*function)(Args), const Args& args) {
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  const int threads = blockDim.x * blockDim.y;
  if (threads > 1024 || threads % 32) return cudaErrorInvalidConfiguration;
  kernel = [&] { function(args); };
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block(threads);
  return cudaSuccess;
}

}  // namespace emulator

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(...)
#define __syncthreads() emulator::pause(emulator::State::kAtBarrier)
#define __shfl_xor_sync(mask, value, bits) emulator::gather(value)[emulator::current % 32 ^ bits]
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
#define rsqrtf(x) (1 / sqrtf(x))
using std::min;

// A GPU of two processors, so that a few rows already take a persistent block round its loop.
#define cudaDeviceGetAttribute(value, name, device) (*(value) = 2, cudaSuccess)
#define cudaFuncGetAttributes(attributes, kernel) cudaSuccess
#define cudaGetErrorString(status) "the emulator refused the launch"
#define cudaGetLastError() cudaSuccess
#define cudaLaunchKernelEx emulator::launch

#define aoti_torch_create_device_guard(index, guard) 0
#define aoti_torch_delete_device_guard(guard) 0
#define aoti_torch_device_type_cuda aoti_torch_device_type_cpu
#define aoti_torch_get_current_cuda_stream(index, stream) 0
#define aoti_torch_get_device_index(tensor, index) (*(index) = 0)
#define aoti_torch_library_init_impl(name, key, ...) \
  aoti_torch_library_init_impl(name, "CPU", __VA_ARGS__)
