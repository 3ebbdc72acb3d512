// How a kernel reads and writes tensors. It works on packs of `Format::kSize` floats, and is
// written once for every format: `with_format` picks the fastest that the tensors allow.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <torch/headeronly/core/ScalarType.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>

#define DEVICE __device__ __forceinline__

using torch::headeronly::ScalarType;

// A contiguous tensor as a kernel sees it. `data` is null for an absent one.
struct Buffer {
  void* data = nullptr;
  ScalarType dtype = ScalarType::Float;
};

template <typename T, int N>
struct alignas(N % 4 == 0 ? 4 * sizeof(T) : sizeof(T)) Array {
  T values[N];
  DEVICE T& operator[](int i) { return values[i]; }
  DEVICE const T& operator[](int i) const { return values[i]; }
};

template <int N>
using Floats = Array<float, N>;

DEVICE float2 widen(float2 pair) { return pair; }
DEVICE float2 widen(__half2 pair) { return __half22float2(pair); }
DEVICE float2 widen(__nv_bfloat162 pair) { return __bfloat1622float2(pair); }
DEVICE void narrow(float2 wide, float2& pair) { pair = wide; }
DEVICE void narrow(float2 wide, __half2& pair) { pair = __float22half2_rn(wide); }
DEVICE void narrow(float2 wide, __nv_bfloat162& pair) { pair = __float22bfloat162_rn(wide); }

// 16 bytes at a time, when every tensor has one dtype. `Pair` is two values of it.
template <typename Pair>
struct Packed {
  static constexpr bool kPacked = true;
  static constexpr int kSize = 2 * 16 / sizeof(Pair);
  using Raw = uint4;  // a pack as loaded, in as few registers as can be

  static DEVICE Raw load(Buffer from, int64_t pack) {
    return static_cast<const Raw*>(from.data)[pack];
  }

  static DEVICE void store(Buffer to, int64_t pack, Floats<kSize> values) {
    static_cast<Raw*>(to.data)[pack] = repack(values);
  }

  static DEVICE Floats<kSize> unpack(Raw raw) {
    Pair pairs[kSize / 2];
    memcpy(static_cast<void*>(pairs), &raw, sizeof raw);
    Floats<kSize> values;
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      const float2 wide = widen(pairs[i]);
      values[2 * i] = wide.x;
      values[2 * i + 1] = wide.y;
    }
    return values;
  }

  static DEVICE Floats<kSize> round_like(Buffer, Floats<kSize> values) {
    return unpack(repack(values));
  }

 private:
  static DEVICE Raw repack(Floats<kSize> values) {
    Pair pairs[kSize / 2];
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) narrow({values[2 * i], values[2 * i + 1]}, pairs[i]);
    Raw raw;
    memcpy(&raw, pairs, sizeof raw);
    return raw;
  }
};

// N values at a time, of whichever dtype each tensor has.
template <int N>
struct Mixed {
  static constexpr bool kPacked = false;
  static constexpr int kSize = N;
  using Raw = Floats<N>;

  static DEVICE Raw load(Buffer from, int64_t pack) {
    if (from.dtype == ScalarType::Half) return cast<float>(at<__half>(from, pack));
    if (from.dtype == ScalarType::BFloat16) return cast<float>(at<__nv_bfloat16>(from, pack));
    return at<float>(from, pack);
  }

  static DEVICE void store(Buffer to, int64_t pack, Floats<N> values) {
    if (to.dtype == ScalarType::Half) {
      at<__half>(to, pack) = cast<__half>(values);
    } else if (to.dtype == ScalarType::BFloat16) {
      at<__nv_bfloat16>(to, pack) = cast<__nv_bfloat16>(values);
    } else {
      at<float>(to, pack) = values;
    }
  }

  static DEVICE Floats<N> unpack(Raw raw) { return raw; }

  static DEVICE Floats<N> round_like(Buffer like, Floats<N> values) {
    if (like.dtype == ScalarType::Half) return cast<float>(cast<__half>(values));
    if (like.dtype == ScalarType::BFloat16) return cast<float>(cast<__nv_bfloat16>(values));
    return values;
  }

 private:
  template <typename T>
  static DEVICE Array<T, N>& at(Buffer buffer, int64_t pack) {
    return static_cast<Array<T, N>*>(buffer.data)[pack];
  }

  // By name: Torch's build flags turn the implicit conversions off.
  static DEVICE void convert(__half from, float& to) { to = __half2float(from); }
  static DEVICE void convert(__nv_bfloat16 from, float& to) { to = __bfloat162float(from); }
  static DEVICE void convert(float from, __half& to) { to = __float2half_rn(from); }
  static DEVICE void convert(float from, __nv_bfloat16& to) { to = __float2bfloat16_rn(from); }

  template <typename To, typename From>
  static DEVICE Array<To, N> cast(Array<From, N> from) {
    Array<To, N> to;
#pragma unroll
    for (int i = 0; i < N; ++i) convert(from[i], to[i]);
    return to;
  }
};

// Calls `body(Format{})` for tensors whose rows are `width` long.
template <typename Body>
void with_format(int64_t width, std::initializer_list<Buffer> buffers, Body body) {
  const ScalarType dtype = buffers.begin()->dtype;
  bool aligned = width % 4 == 0, alike = true;
  for (const Buffer& buffer : buffers) {
    aligned &= reinterpret_cast<uintptr_t>(buffer.data) % 16 == 0;
    alike &= !buffer.data || buffer.dtype == dtype;
  }
  if (!aligned) return body(Mixed<1>{});
  if (alike && dtype == ScalarType::Float) return body(Packed<float2>{});
  if (!alike || width % 8) return body(Mixed<4>{});
  if (dtype == ScalarType::Half) return body(Packed<__half2>{});
  return body(Packed<__nv_bfloat162>{});
}
