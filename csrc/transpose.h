// Moves data between the callers' layouts and the kernels'.
#pragma once

#include <utility>

#include "simd.h"

// Within each block of kBlock lanes, interleaves the lower or the upper halves of a and b, kUnit lanes at a time.
template <class S, int kBlock, int kUnit, int kUpper, int... I>
INLINE typename S::Vec zip(typename S::Vec a, typename S::Vec b, std::integer_sequence<int, I...>) {
  constexpr int L = sizeof...(I);
#define SOURCE (I / kBlock * kBlock + kUpper * kBlock / 2 + I % kBlock / kUnit / 2 * kUnit + I % kUnit + I / kUnit % 2 * L)
#if defined(__clang__)
  return __builtin_shufflevector(a, b, SOURCE...);
#else
  return __builtin_shuffle(a, b, typename S::Mask{SOURCE...});
#endif
#undef SOURCE
}

// AVX2 shuffles in one instruction only within the halves of a vector, so it transposes those and then swaps them.
template <class S, int L>
INLINE void transpose_square(typename S::Vec (&rows)[L]) {
  constexpr auto lanes = std::make_integer_sequence<int, L>{};
  constexpr int B = sizeof rows[0] == 32 ? L / 2 : L;
  UNROLL for (int round = 0; round < __builtin_ctz(B); ++round) {
    typename S::Vec next[L];
    UNROLL for (int i = 0; i < L / 2; ++i) {
      const int from = i / (B / 2) * B + i % (B / 2);
      next[2 * i] = zip<S, B, 1, 0>(rows[from], rows[from + B / 2], lanes);
      next[2 * i + 1] = zip<S, B, 1, 1>(rows[from], rows[from + B / 2], lanes);
    }
    UNROLL for (int i = 0; i < L; ++i) rows[i] = next[i];
  }
  if constexpr (B < L) {
    UNROLL for (int i = 0; i < B; ++i) {
      const typename S::Vec a = rows[i], b = rows[i + B];
      rows[i] = zip<S, L, B, 0>(a, b, lanes), rows[i + B] = zip<S, L, B, 1>(a, b, lanes);
    }
  }
}

// to(c)[r] = from(r)[c], where both give the address of a line. It takes the largest squares that fit, and lets them
// overlap at the edges.
template <class T, int kSize = kBytes, class From, class To>
void transpose(Index rows, Index columns, From from, To to) {
  using S = Simd<T, kSize>;
  constexpr int L = kSize / sizeof(T);
  if (rows < L || columns < L) {
    if constexpr (kSize > 16) return transpose<T, kSize / 2>(rows, columns, from, to);
    for (Index r = 0; r < rows; ++r) {
      const T* line = from(r);
      for (Index c = 0; c < columns; ++c) to(c)[r] = line[c];
    }
    return;
  }
  for (Index column = 0; column < columns; column += L) {
    const Index c = column + L <= columns ? column : columns - L;
    for (Index row = 0; row < rows; row += L) {
      const Index r = row + L <= rows ? row : rows - L;
      typename S::Vec square[L];
      UNROLL for (int i = 0; i < L; ++i) square[i] = *reinterpret_cast<const typename S::Unaligned*>(from(r + i) + c);
      transpose_square<S>(square);
      UNROLL for (int i = 0; i < L; ++i) *reinterpret_cast<typename S::Unaligned*>(to(c + i) + r) = square[i];
    }
  }
}
