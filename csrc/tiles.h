// Products on the AMX tiles of Intel's processors. A tile is 16 lines of one vector, so a packed strip is a stack of them.
#pragma once

#include "simd.h"

using Packed = std::uint32_t;  // two bfloat16 numbers

constexpr Index kTileLines = 16;

#if defined(__AMX_BF16__) && defined(__AVX512BF16__) && defined(__linux__)
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

constexpr bool kHasTiles = true;

// Linux lets a process use the tiles once it has asked, as PyTorch does for its own products in bfloat16.
inline bool ask_for_tiles() {
  constexpr unsigned kTilesAndBFloat16 = 1 << 24 | 1 << 22, kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & kTilesAndBFloat16) != kTilesAndBFloat16) return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// GCC's intrinsics do not tell it all the memory that they touch.
INLINE void barrier(const void* touched) { asm volatile("" : : "r"(touched) : "memory"); }

// Gives this thread's tiles their full size, and then the shapes back that they had.
class TilesInUse {
 public:
  explicit TilesInUse(bool wanted) : wanted_(wanted) {
    if (!wanted) return;
    Shapes full = {1, 0, {}, {}, {}};
    for (int tile = 0; tile < 8; ++tile) full.bytes[tile] = kBytes, full.lines[tile] = kTileLines;
    barrier(&full), barrier(&before_);
    _tile_storeconfig(&before_);
    _tile_loadconfig(&full);
    barrier(&full), barrier(&before_);
  }

  ~TilesInUse() {
    if (!wanted_) return;
    _tile_loadconfig(&before_);
    barrier(&before_);
  }

 private:
  struct alignas(64) Shapes {
    std::uint8_t palette, first_line, reserved[14];
    std::uint16_t bytes[16];
    std::uint8_t lines[16];
  } before_ = {};
  const bool wanted_;
};

// As `product`, but in whole tiles. So `left` must hold zeros up to a multiple of 16 steps, and `right` finite numbers.
// In `right`, a tile's steps are neighbours, and 15 columns past the last must be there to be read.
template <int V, class Left, class Right, class Emit>
INLINE void product_by_tiles(Left left, Right right, Index steps, Index first, Index last, Emit emit) {
  const Index left_stride = (left(1, 0) - left(0, 0)) * sizeof(Packed), right_stride = (right(0, 1) - right(0, 0)) * sizeof(Packed);
  alignas(64) float sums[V][kTileLines][kLanes<float>];
  for (; first < last; first += kTileLines) {
    barrier(sums);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    for (Index step = 0; step < steps; step += kTileLines) {
      _tile_loadd(3, right(step, first), right_stride);
      _tile_loadd(4, left(step, 0), left_stride);
      _tile_dpbf16ps(0, 3, 4);
      if constexpr (V > 1) {
        _tile_loadd(5, left(step, 1), left_stride);
        _tile_dpbf16ps(1, 3, 5);
      }
      if constexpr (V > 2) {
        _tile_loadd(6, left(step, 2), left_stride);
        _tile_dpbf16ps(2, 3, 6);
      }
    }
    _tile_stored(0, sums[0], kBytes);
    if constexpr (V > 1) _tile_stored(1, sums[1], kBytes);
    if constexpr (V > 2) _tile_stored(2, sums[2], kBytes);
    barrier(sums);
    for (Index n = 0; n < kTileLines && first + n < last; ++n) {
      UNROLL for (int v = 0; v < V; ++v) emit(first + n, v, load(sums[v][n]));
    }
  }
}
#else
constexpr bool kHasTiles = false;
inline bool ask_for_tiles() { return false; }
struct TilesInUse {
  explicit TilesInUse(bool) {}
};
template <int V, class... Arguments>
void product_by_tiles(Arguments...) {}
#endif
