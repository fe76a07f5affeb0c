// Vector types of the instruction set that this file is compiled for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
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

// A type for memory only. Loading widens it to float32, and storing rounds to the nearest, with ties to even.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  BFloat16(float value) {
    std::uint32_t wide;
    std::memcpy(&wide, &value, sizeof wide);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    const std::uint32_t wide = std::uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
};
// The type in which numbers stored as T are computed.
template <class T> using Wide = std::conditional_t<std::is_same_v<T, BFloat16>, float, T>;

template <class T, int kSize = kBytes>
struct Simd {
  using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
  typedef T Vec __attribute__((vector_size(kSize)));
  typedef T Unaligned __attribute__((vector_size(kSize), aligned(sizeof(T))));
  typedef Int Mask __attribute__((vector_size(kSize)));
};
template <class T> using Vec = typename Simd<Wide<T>>::Vec;
template <class T> using Mask = typename Simd<Wide<T>>::Mask;
template <class T> constexpr int kLanes = kBytes / sizeof(Wide<T>);
template <class T> constexpr int kPanel = kVectors * kLanes<T>;

template <class T> INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename Simd<T>::Unaligned*>(from);
}
template <class T> INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename Simd<T>::Unaligned*>(to) = value;
}

using Halves = Simd<std::uint16_t, kBytes / 2>;
INLINE Vec<float> load(const BFloat16* from) {
  const Halves::Vec halves = *reinterpret_cast<const Halves::Unaligned*>(from);
#if defined(__AVX512F__)  // GCC widens a vector in two halves
  return (Vec<float>)((Vec<std::uint32_t>)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves) << 16);
#elif defined(__AVX2__)
  return (Vec<float>)((Vec<std::uint32_t>)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Vec<float>)(__builtin_convertvector(halves, Vec<std::uint32_t>) << 16);
#endif
}
INLINE void store(BFloat16* to, Vec<float> value) {
  const auto wide = (Vec<std::uint32_t>)value;
  const Vec<std::uint32_t> rounded = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  *reinterpret_cast<Halves::Unaligned*>(to) = __builtin_convertvector(rounded, Halves::Vec);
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
