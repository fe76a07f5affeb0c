// Vector types of the instruction set that this file is compiled for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Index = std::int64_t;

// A product keeps kVectors x kColumns sums in registers: 24 of 32 registers, or 12 of 16.
#if defined(__AVX512F__)
constexpr int kBytes = 64, kColumns = 8;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kColumns = 4;
#elif defined(__aarch64__)
constexpr int kBytes = 16, kColumns = 8;
#else
constexpr int kBytes = 16, kColumns = 4;
#endif
constexpr int kVectors = 3;

template <class T>
struct Simd {
  using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
  typedef T Vec __attribute__((vector_size(kBytes)));
  typedef T Unaligned __attribute__((vector_size(kBytes), aligned(sizeof(T))));
  typedef Int Mask __attribute__((vector_size(kBytes)));
};
template <class T> using Vec = typename Simd<T>::Vec;
template <class T> using Mask = typename Simd<T>::Mask;
template <class T> constexpr int kLanes = kBytes / sizeof(T);
template <class T> constexpr int kPanel = kVectors * kLanes<T>;

template <class T> INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename Simd<T>::Unaligned*>(from);
}
template <class T> INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename Simd<T>::Unaligned*>(to) = value;
}
template <class T> INLINE void add_to(T* to, Vec<T> value) { store(to, load(to) + value); }

// Zeroes the other lanes by their bits, so that a NaN there cannot spread.
template <class T> INLINE Vec<T> keep(Mask<T> lanes, Vec<T> value) { return (Vec<T>)((Mask<T>)value & lanes); }

template <class T> INLINE Mask<T> lanes_between(int low, int high) {
  using Int = typename Simd<T>::Int;
  Mask<T> lane{};
  UNROLL for (int i = 0; i < kLanes<T>; ++i) lane[i] = i;
  return (Mask<T>)((lane >= Int(low)) & (lane < Int(high)));
}

constexpr Index round_up(Index value, Index step) { return (value + step - 1) / step * step; }

// Interleaves the lanes of a and b from lane kFrom on.
template <class T, int kFrom, int... I>
INLINE Vec<T> zip(Vec<T> a, Vec<T> b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + I / 2 + I % 2 * kLanes<T>)...);
#else
  return __builtin_shuffle(a, b, Mask<T>{(kFrom + I / 2 + I % 2 * kLanes<T>)...});
#endif
}

template <class T> INLINE void transpose_square(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int L = kLanes<T>;
  constexpr auto lanes = std::make_integer_sequence<int, L>{};
  UNROLL for (int round = 0; round < __builtin_ctz(L); ++round) {
    Vec<T> next[L];
    UNROLL for (int i = 0; i < L / 2; ++i) {
      next[2 * i] = zip<T, 0>(rows[i], rows[i + L / 2], lanes);
      next[2 * i + 1] = zip<T, L / 2>(rows[i], rows[i + L / 2], lanes);
    }
    UNROLL for (int i = 0; i < L; ++i) rows[i] = next[i];
  }
}

// to(c)[r] = from(r)[c], where both give the address of a line. At the edges, squares overlap.
template <class T, class From, class To>
void transpose(Index rows, Index columns, From from, To to) {
  constexpr int L = kLanes<T>;
  if (rows < L || columns < L) {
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
      Vec<T> square[L];
      UNROLL for (int i = 0; i < L; ++i) square[i] = load<T>(from(r + i) + c);
      transpose_square<T>(square);
      UNROLL for (int i = 0; i < L; ++i) store<T>(to(c + i) + r, square[i]);
    }
  }
}
