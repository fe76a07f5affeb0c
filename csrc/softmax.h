// Softmax in float32.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>

#include "simd.h"

constexpr float kBlocked = -std::numeric_limits<float>::infinity();

// Combines all lanes, half with half.
template <int kSize = kBytes, class Combine>
INLINE float reduce(typename Simd<float, kSize>::Vec lanes, Combine combine) {
  if constexpr (kSize == 8) {
    return combine(lanes[0], lanes[1]);
  } else {
    typename Simd<float, kSize / 2>::Vec halves[2];
    std::memcpy(halves, &lanes, kSize);
    return reduce<kSize / 2>(combine(halves[0], halves[1]), combine);
  }
}

INLINE float total(Vec<float> lanes) {
  return reduce(lanes, [](auto a, auto b) LAMBDA { return a + b; });
}

// e^x for x ≤ 0, to about one unit in the last place: 2^n times Taylor's series on the remainder.
INLINE Vec<float> exp_negative(Vec<float> x) {
  constexpr float kRound = 12582912.f;  // adding 1.5 · 2²³ leaves the nearest integer in the low bits
  const Vec<float> shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Vec<float> r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec<float> sum = r * (1.f / 5040) + 1.f / 720;
  UNROLL for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) sum = sum * r + term;
  typedef std::uint32_t Bits __attribute__((vector_size(kBytes)));
  return keep<float>(~(Mask<float>)(x < -87.f), sum * (Vec<float>)(((Bits)shifted + 127) << 23));
}

// The larger of each lane, and b's where either is NaN. GCC does not find the one instruction for a constant.
INLINE Vec<float> larger(Vec<float> a, Vec<float> b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (kBytes == 32) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

// 2^x for x ≤ 0, to about two units in the last place, and exactly 0 from −126.5 down. The polynomial is a minimax fit.
INLINE Vec<float> exp2_negative(Vec<float> x) {
  constexpr float kRound = 12582912.f + 127;  // adding it leaves the nearest integer's exponent in the low bits
  x = larger(Vec<float>{} - 127, x);
  const Vec<float> shifted = x + kRound, r = x - (shifted - kRound);
  Vec<float> sum = r * 1.32647273e-3f + 9.67151299e-3f;
  UNROLL for (float term : {5.55073358e-2f, 0.240222424f, 0.693147004f, 1.f}) sum = sum * r + term;
  return sum * (Vec<float>)((Vec<std::uint32_t>)shifted << 23);
}

// `row` has room up to a whole vector.
inline void softmax_in_place(float* row, Index keys) {
  constexpr int L = kLanes<float>;
  std::fill(row + keys, row + round_up(keys, L), kBlocked);
  Vec<float> peaks = Vec<float>{} + std::numeric_limits<float>::lowest(), sums = {};
  for (Index j = 0; j < keys; j += L) peaks = load(row + j) > peaks ? load(row + j) : peaks;
  const float peak = reduce(peaks, [](auto a, auto b) LAMBDA { return a > b ? a : b; });
  for (Index j = 0; j < keys; j += L) {
    const Vec<float> value = exp_negative(load(row + j) - peak);
    store(row + j, value);
    sums += value;
  }
  const float sum = total(sums), factor = sum == 0 ? 0 : 1 / sum;  // a query with no keys gets zeros
  for (Index j = 0; j < keys; j += L) store(row + j, load(row + j) * factor);
}
