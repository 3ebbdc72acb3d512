// The host's side of an op: checking tensors, allocating results and launching kernels.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <sstream>
#include <vector>

#include "binding.h"
#include "formats.cuh"

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return Shape(sizes.begin(), sizes.end());
}

// A kernel given to `Call::launch_early` calls this before it touches a tensor. From Hopper on,
// programmatic dependent launch starts it early. This waits for the previous kernel to finish.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// One call of an op. It runs on the device of `x`, and on that device's current stream.
class Call {
 public:
  explicit Call(const Tensor& x) : device_(cuda_index(x)), guard_(device_) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_, &stream_));
  }

  Buffer buffer(const Tensor& tensor) const {
    const ScalarType dtype = tensor.scalar_type();
    STD_TORCH_CHECK(cuda_index(tensor) == device_, "Expected all tensors on one device.");
    STD_TORCH_CHECK(tensor.is_contiguous(), "Expected contiguous tensors.");
    STD_TORCH_CHECK(
        dtype == ScalarType::BFloat16 || dtype == ScalarType::Half || dtype == ScalarType::Float,
        "Expected bfloat16, float16 or float32.");
    return {tensor.data_ptr(), dtype};
  }

  // For an optional tensor that must hold `numel` values.
  Buffer buffer(const OptionalTensor& tensor, int64_t numel) const {
    if (!tensor) return {};
    STD_TORCH_CHECK(tensor->numel() == numel, "Expected ", numel, " values, not ", tensor->numel());
    return buffer(*tensor);
  }

  Tensor empty(const Shape& shape, ScalarType dtype) const {
    Shape strides(shape.size(), 1);
    for (size_t i = shape.size(); i > 1; --i) {
      strides[i - 2] = strides[i - 1] * std::max<int64_t>(shape[i - 1], 1);
    }
    const int32_t code = dtype == ScalarType::BFloat16 ? aoti_torch_dtype_bfloat16()
                         : dtype == ScalarType::Half   ? aoti_torch_dtype_float16()
                                                       : aoti_torch_dtype_float32();
    AtenTensorHandle handle = nullptr;
    const auto status = aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), code,
                                                 aoti_torch_device_type_cuda(), device_, &handle);
    STD_TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "CUDA out of memory. Allocation failed.");
    return Tensor(handle);
  }

  int processors() const { return attribute(cudaDevAttrMultiProcessorCount); }

  template <typename Args>
  void launch(void (*kernel)(Args), int64_t blocks, dim3 threads, const Args& args) const {
    start(kernel, blocks, threads, args, false);
  }

  // Only for kernels that call `wait_for_inputs`.
  template <typename Args>
  void launch_early(void (*kernel)(Args), int64_t blocks, dim3 threads, const Args& args) const {
    // Go by the code's architecture, not the card's: older PTX has no wait, even on a new card.
    static std::atomic<int> architectures[128];
    std::atomic<int>& architecture = architectures[device_];
    if (architecture == 0) {
      cudaFuncAttributes compiled{};
      check(cudaFuncGetAttributes(&compiled, kernel));
      architecture = compiled.ptxVersion;
    }
    start(kernel, blocks, threads, args, architecture >= 90);
  }

 private:
  static int32_t cuda_index(const Tensor& tensor) {
    STD_TORCH_CHECK(tensor.is_cuda(), "Expected all tensors on one CUDA device.");
    return tensor.get_device_index();
  }

  template <typename Args>
  void start(void (*kernel)(Args), int64_t blocks, dim3 threads, const Args& args,
             bool early) const {
    if (blocks == 0) return;
    STD_TORCH_CHECK(blocks <= INT32_MAX, "The tensor is too large for one launch.");
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(blocks);
    config.blockDim = threads;
    config.stream = static_cast<cudaStream_t>(stream_);
    config.attrs = &overlap;
    config.numAttrs = early ? 1 : 0;
    check(cudaLaunchKernelEx(&config, kernel, args));
  }

  int attribute(cudaDeviceAttr name) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device_));
    return value;
  }

  void check(cudaError_t status) const {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // clears the error, or Torch would report it at its own next launch
    std::ostringstream message;
    message << "CUDA error: " << cudaGetErrorString(status) << ".";
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
      message << " This GPU is sm_" << attribute(cudaDevAttrComputeCapabilityMajor)
              << attribute(cudaDevAttrComputeCapabilityMinor) << ", and the package was built for";
      for (int architecture : {__CUDA_ARCH_LIST__}) message << " sm_" << architecture / 10;
      message << ". Add it to cuda-capabilities in build.toml, and build again.";
    }
    throw std::runtime_error(message.str());
  }

  int32_t device_;
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_ = nullptr;
};
