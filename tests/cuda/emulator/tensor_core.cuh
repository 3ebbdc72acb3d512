// Replaces the header of this name: mma.m16n8k16, with the fragments that the PTX manual gives.
#pragma once

#include "formats.cuh"

template <typename Pair>
void multiply_add(Floats<4>& sums, uint2 upper, uint2 lower, uint2 b) {
  struct Fragments {
    Floats<8> a, b;
  };
  const Fragments* lanes = emulator::gather(Fragments{
      Packed<Pair>::unpack({upper.x, upper.y, lower.x, lower.y}),
      Packed<Pair>::unpack({b.x, b.y, 0, 0}),
  });
  const int g = emulator::current % 32 / 4, t = emulator::current % 4;
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2, column = 2 * t + i % 2;
    for (int k = 0; k < 16; ++k) {
      sums[i] += lanes[4 * g + k / 4].a[4 * half + k % 4] * lanes[4 * column + k / 4].b[k % 4];
    }
  }
}
