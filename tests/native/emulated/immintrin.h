// Stands in for the compiler's header, so that the source for AVX-512, its bfloat16 instructions and AMX runs on any
// x86-64 processor. Each intrinsic follows its definition in Intel's manual, and aborts where a processor would fault.
#pragma once

#include <cpuid.h>
#include <unistd.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define __AVX512F__ 1
#define __AVX512BF16__ 1
#define __AMX_BF16__ 1

typedef float __m512 __attribute__((vector_size(64)));
typedef std::int32_t __m512i __attribute__((vector_size(64)));
typedef std::uint16_t __m512bh __attribute__((vector_size(64)));
typedef std::uint16_t __m256i __attribute__((vector_size(32)));

namespace emulated {
inline bool permitted = false;
inline thread_local std::uint8_t config[64], tiles[8][16][64];

inline std::uint16_t rounded(float value) {
  const auto bits = __builtin_bit_cast(std::uint32_t, value);
  return std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline int bytes(int tile) { return config[16 + 2 * tile] | config[17 + 2 * tile] << 8; }

inline int lines(int tile) {
  if (!permitted || config[0] != 1 || !config[48 + tile]) std::abort();
  return config[48 + tile];
}
}  // namespace emulated

#define __builtin_cpu_supports(name) true
#define __get_cpuid_count(leaf, part, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u, true)
#define syscall(number, request, feature) (emulated::permitted = request == 0x1023 && feature == 18, 0)

inline __m512i _mm512_set1_epi32(int value) { return __m512i{} + value; }

inline __m512i _mm512_maskz_cvtepu16_epi32(int, __m256i halves) { return __builtin_convertvector(halves, __m512i); }

__attribute__((noinline)) inline __m512bh _mm512_cvtne2ps_pbh(__m512 upper, __m512 lower) {
  __m512bh halves = {};
  for (int i = 0; i < 16; ++i) halves[i] = emulated::rounded(lower[i]), halves[16 + i] = emulated::rounded(upper[i]);
  return halves;
}

__attribute__((noinline)) inline __m512i _mm512_permutexvar_epi16(__m512i order, __m512i values) {
  __m512bh halves = {};
  for (int i = 0; i < 32; ++i) halves[i] = ((__m512bh)values)[((__m512bh)order)[i] % 32];
  return (__m512i)halves;
}

inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto x = (__m512i)a, y = (__m512i)b;
  return sums + (__m512)(x & ~0xffff) * (__m512)(y & ~0xffff) + (__m512)(x << 16) * (__m512)(y << 16);
}

__attribute__((noinline)) inline void _tile_storeconfig(void* to) { std::memcpy(to, emulated::config, 64); }

__attribute__((noinline)) inline void _tile_loadconfig(const void* from) {
  std::memcpy(emulated::config, from, 64);
  std::memset(emulated::tiles, 0, sizeof emulated::tiles);
  for (int i = 2; i < 64; ++i) {
    const int most = i >= 16 && i < 32 && i % 2 == 0 ? 64 : i >= 48 && i < 56 ? 16 : 0;
    if (emulated::config[i] > most) std::abort();
  }
}

__attribute__((noinline)) inline void _tile_zero(int tile) { std::memset(emulated::tiles[tile], 0, 64 * emulated::lines(tile)); }

__attribute__((noinline)) inline void _tile_loadd(int tile, const void* from, long stride) {
  for (int i = 0; i < emulated::lines(tile); ++i) std::memcpy(emulated::tiles[tile][i], (const char*)from + i * stride, emulated::bytes(tile));
}

__attribute__((noinline)) inline void _tile_stored(int tile, void* to, long stride) {
  for (int i = 0; i < emulated::lines(tile); ++i) std::memcpy((char*)to + i * stride, emulated::tiles[tile][i], emulated::bytes(tile));
}

// sums[m][n] += Σ_k a[m][2k] · b[k][2n] + a[m][2k + 1] · b[k][2n + 1]
__attribute__((noinline)) inline void _tile_dpbf16ps(int sums, int a, int b) {
  using namespace emulated;
  if (sums == a || sums == b || a == b || lines(sums) != lines(a) || bytes(a) != 4 * lines(b) || bytes(sums) != bytes(b)) std::abort();
  for (int m = 0; m < lines(a); ++m) {
    __m512 line;
    std::memcpy(&line, tiles[sums][m], 64);
    for (int k = 0; k < lines(b); ++k) {
      __m512bh lanes;
      int entry;
      std::memcpy(&lanes, tiles[b][k], 64), std::memcpy(&entry, tiles[a][m] + 4 * k, 4);
      line = _mm512_dpbf16_ps(line, lanes, (__m512bh)_mm512_set1_epi32(entry));
    }
    std::memcpy(tiles[sums][m], &line, 64);
  }
}
