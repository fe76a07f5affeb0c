// Products of bfloat16 numbers, summed in float32. One instruction takes two steps of a product, so operands are
// packed two steps to a lane just before it. All else stays in float32.
#pragma once

#include "panel.h"
#include "system.h"
#include "tiles.h"
#include "transpose.h"

// The AVX-512 library also runs on processors without these instructions, where `packs` is false.
#if defined(__AVX512BF16__)
#include <immintrin.h>

template <class T> constexpr bool kCanPack = std::is_same_v<T, float>;

// Only AMD's dot product is known to be faster than two multiply-adds.
inline Products fastest_products() {
  if (!__builtin_cpu_supports("avx512bf16")) return kExact;
  return ask_for_tiles() ? kByTiles : __builtin_cpu_is("amd") ? kByDots : kExact;
}

INLINE Vec<float> multiply_add(Vec<float> sum, Vec<Packed> lanes, Packed entry) {
  return _mm512_dpbf16_ps(sum, (__m512bh)lanes, (__m512bh)_mm512_set1_epi32(entry));
}

// The lanes of a and then those of b, rounded to the nearest.
INLINE Vec<Packed> pack_neighbours(Vec<float> a, Vec<float> b) { return (Vec<Packed>)_mm512_cvtne2ps_pbh(b, a); }

// Each lane of a with the same lane of b.
INLINE Vec<Packed> pack_across(Vec<float> a, Vec<float> b) {
  Vec<Packed> order;
  UNROLL for (Packed i = 0; i < 16; ++i) order[i] = i | (i + 16) << 16;
  return (Vec<Packed>)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pack_neighbours(a, b));
}
#else
template <class T> constexpr bool kCanPack = false;
inline Products fastest_products() { return kExact; }
Vec<Packed> pack_neighbours(Vec<float>, Vec<float>);
Vec<Packed> pack_across(Vec<float>, Vec<float>);
#endif

// Whether a call's products use them. Narrow products would spend as long on packing.
inline bool packs(const Call& call) {
  const bool suits = call.width_in >= 64 && call.width_in % 2 == 0 && call.width_out / call.heads % 2 == 0;
  return kCanPack<float> && call.products != kExact && suits && call.width_out >= 2 * kLanes<float>;
}

inline bool uses_tiles(const Call& call) { return kHasTiles && call.products == kByTiles && packs(call); }

// One thread's packed copies of a side's matrix and of a panel.
class PackedOperands {
 public:
  const bool for_tiles;

  explicit PackedOperands(const Call& call)
      : for_tiles(uses_tiles(call)),
        in_(call.width_in),
        out_(call.width_out),
        size_(in_ * out_ / 2),
        spare_(for_tiles * kTileLines * std::max(in_, out_)),
        by_input_(size_),
        by_output_(size_ + spare_),
        turned_(for_tiles * size_ + spare_),
        strips_(std::max(in_, out_) * kPanel<float>) {
    if (for_tiles) clear(by_output_.get() + size_, spare_), clear(turned_.get() + size_, spare_);
  }

  // [input / 2][output], or its transpose for tiles
  const Packed* by_input(const float* matrix) {
    const bool is_new = std::exchange(sources_[0], matrix) != matrix;
    for (Index k = 0; is_new && k < in_; k += 2) {
      each_vector(out_, kLanes<float>, [&](Index n) LAMBDA {
        const float* from = matrix + k * out_ + n;
        store(by_input_.get() + k / 2 * out_ + n, pack_across(load(from), load(from + out_)));
      });
    }
    if (!for_tiles) return by_input_.get();
    auto turned = [&](Index n) { return turned_.get() + n * in_ / 2; };
    if (is_new) transpose<Packed>(in_ / 2, out_, [&](Index k) { return by_input_.get() + k * out_; }, turned);
    return turned(0);
  }

  // [input][output / 2]
  const Packed* by_output(const float* matrix) {
    each_vector(matrix == sources_[1] ? 0 : in_ * out_, 2 * kLanes<float>, [&](Index i) LAMBDA {
      store(by_output_.get() + i / 2, pack_neighbours(load(matrix + i), load(matrix + i + kLanes<float>)));
    });
    return sources_[1] = matrix, by_output_.get();
  }

  // The channels [first, last), until the next call.
  Strips<Packed> channels(const Strips<float> from, int vectors, Index first, Index last) const {
    const Index steps = (last - first) / 2, room = for_tiles ? round_up(steps, kTileLines) : steps;
    const auto to = Strips<Packed>::from(strips_.get(), room);
    for (int v = 0; v < vectors; ++v) {
      for (Index c = first; c < last; c += 2) {
        store(to.at((c - first) / 2, v), pack_across(load(from.at(c, v)), load(from.at(c + 1, v))));
      }
      for (Index step = steps; step < room; ++step) store(to.at(step, v), Vec<Packed>{});
    }
    return to;
  }

 private:
  // The last one overlaps the one before.
  template <class Visit>
  static INLINE void each_vector(Index count, Index size, Visit visit) {
    for (Index i = 0; i < count; i += size) visit(std::min(i, count - size));
  }

  const Index in_, out_, size_, spare_;  // tiles read past a matrix's end
  const Buffer<Packed> by_input_, by_output_, turned_, strips_;
  const float* sources_[2] = {};
};
