// Vector types of the instruction set that this file is compiled for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
// Unrolls a loop of fixed length, so that its arrays stay in registers.
#if defined(__clang__)
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 24")
#endif

// Declares the members that Python fills in. ops/library.py builds its own struct from this text, so the two agree.
#define SHARED(...) \
  __VA_ARGS__       \
  static constexpr const char* kFields = #__VA_ARGS__;

using Index = std::int64_t;

// A product keeps kVectors x kColumns sums in registers: 24 of 32 registers, or 12 of 16.
#if defined(__AVX512F__)
constexpr int kBytes = 64, kColumns = 8;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kColumns = 4;
#elif defined(__aarch64__)  // NEON
constexpr int kBytes = 16, kColumns = 8;
#else
constexpr int kBytes = 16, kColumns = 4;
#endif
constexpr int kVectors = 3;

template <class T, int kSize = kBytes>
struct Simd {
  using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
  typedef T Vec __attribute__((vector_size(kSize)));
  typedef T Unaligned __attribute__((vector_size(kSize), aligned(sizeof(T))));
  typedef Int Mask __attribute__((vector_size(kSize)));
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
