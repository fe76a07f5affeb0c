// Moves data between the callers' layouts and the kernels'.
#pragma once

#include <utility>

#include "simd.h"

// Interleaves the lanes of a and b from lane kFrom on.
template <class S, int kFrom, int... I>
INLINE typename S::Vec zip(typename S::Vec a, typename S::Vec b, std::integer_sequence<int, I...>) {
  constexpr int L = sizeof...(I);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + I / 2 + I % 2 * L)...);
#else
  return __builtin_shuffle(a, b, typename S::Mask{(kFrom + I / 2 + I % 2 * L)...});
#endif
}

template <class S, int L>
INLINE void transpose_square(typename S::Vec (&rows)[L]) {
  constexpr auto lanes = std::make_integer_sequence<int, L>{};
  UNROLL for (int round = 0; round < __builtin_ctz(L); ++round) {
    typename S::Vec next[L];
    UNROLL for (int i = 0; i < L / 2; ++i) {
      next[2 * i] = zip<S, 0>(rows[i], rows[i + L / 2], lanes);
      next[2 * i + 1] = zip<S, L / 2>(rows[i], rows[i + L / 2], lanes);
    }
    UNROLL for (int i = 0; i < L; ++i) rows[i] = next[i];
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
