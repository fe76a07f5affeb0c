// Sums over pairs of points. One form, linear in each of five operands, gives them and all their derivatives:
//
//   sum over pairs p = (i, j), heads h, moments m, taps t and a head's channels c of
//     weights[p, h] * harmonics[p, m] * basis[p, t] * rows[j, first[p] + steps[t], h, c] * moments[i, m, h, c]
//
// A call gives its gradient by each operand that has somewhere to put it. An operand that none of those needs may be null.
#pragma once

#include "threads.h"

struct PointCall {
  SHARED(
    Index pairs, queries, keys, heads, head_dim, row_count, taps, moment_count, threads;
    const Index *query, *key, *first, *steps;
    const void *weights, *harmonics, *basis, *rows, *moments;
    void *weights_grad, *harmonics_grad, *basis_grad;  // the last two have a part for each thread, to be added up
    void *rows_grad, *moments_grad;  // start at zero
  )
  static constexpr Index kMostTerms = 32;

  bool valid() const {
    if (std::min({heads, head_dim, taps, moment_count, threads}) < 1 || threads > heads) return false;
    if (std::max(taps, moment_count) > kMostTerms) return false;
    const auto [low, high] = std::minmax_element(steps, steps + taps);
    for (Index p = 0; p < pairs; ++p) {
      if (query[p] < 0 || query[p] >= queries || key[p] < 0 || key[p] >= keys) return false;
      if (first[p] + *low < 0 || first[p] + *high >= row_count) return false;
    }
    return true;
  }
};

template <class T, int kSize>
INLINE T add_lanes(typename Simd<T, kSize>::Vec lanes) {
  if constexpr (kSize == sizeof(T)) {
    return lanes[0];
  } else {
    typename Simd<T, kSize / 2>::Vec halves[2];
    std::memcpy(halves, &lanes, kSize);
    return add_lanes<T, kSize / 2>(halves[0] + halves[1]);
  }
}

// A thread owns whole heads, so no two write the same place. The template's counts are 0 where they are not fixed.
template <class T, int kSize, int kTaps, int kMoments>
void point_heads(const PointCall c, Index part) {
  using V = typename Simd<T, kSize>::Vec;
  using U = typename Simd<T, kSize>::Unaligned;
  const Index taps = kTaps ? kTaps : c.taps, count = kMoments ? kMoments : c.moment_count;
  const Index width = c.heads * c.head_dim;
  const bool values = c.weights_grad || c.harmonics_grad || c.moments_grad;
  const bool spreads = c.weights_grad || c.basis_grad || c.rows_grad;
  auto read = [](const void* data, Index at) LAMBDA -> V { return *(const U*)((const T*)data + at); };
  auto add = [](void* data, Index at, V value) LAMBDA { *(U*)((T*)data + at) += value; };
  Index steps[PointCall::kMostTerms];
  for (Index t = 0; t < taps; ++t) steps[t] = c.steps[t] * width;
  V by_tap[PointCall::kMostTerms] = {}, by_moment[PointCall::kMostTerms] = {};

  for (Index p = 0; p < c.pairs; ++p) {
    const T *harmonics = (const T*)c.harmonics + p * count, *basis = (const T*)c.basis + p * taps;
    const Index row = (c.key[p] * c.row_count + c.first[p]) * width, query = c.query[p] * count * width;
    if (c.basis_grad) std::fill_n(by_tap, taps, V{});
    if (c.harmonics_grad) std::fill_n(by_moment, count, V{});
    for (Index h = c.heads * part / c.threads; h < c.heads * (part + 1) / c.threads; ++h) {
      const T weight = c.weights ? ((const T*)c.weights)[p * c.heads + h] : T(1);
      V dot = {};
      for (Index at = h * c.head_dim; at < (h + 1) * c.head_dim; at += kSize / sizeof(T)) {
        V value = {}, spread = {};
        if (values) {
          UNROLL for (Index t = 0; t < taps; ++t) value += basis[t] * read(c.rows, row + steps[t] + at);
        }
        if (spreads) {
          UNROLL for (Index m = 0; m < count; ++m) spread += harmonics[m] * read(c.moments, query + m * width + at);
        }
        dot += value * spread;
        value *= weight, spread *= weight;
        if (c.harmonics_grad) {
          UNROLL for (Index m = 0; m < count; ++m) by_moment[m] += value * read(c.moments, query + m * width + at);
        }
        if (c.basis_grad) {
          UNROLL for (Index t = 0; t < taps; ++t) by_tap[t] += spread * read(c.rows, row + steps[t] + at);
        }
        if (c.moments_grad) {
          UNROLL for (Index m = 0; m < count; ++m) add(c.moments_grad, query + m * width + at, harmonics[m] * value);
        }
        if (c.rows_grad) {
          UNROLL for (Index t = 0; t < taps; ++t) add(c.rows_grad, row + steps[t] + at, basis[t] * spread);
        }
      }
      if (c.weights_grad) ((T*)c.weights_grad)[p * c.heads + h] = add_lanes<T, kSize>(dot);
    }
    const Index own = part * c.pairs + p;
    for (Index t = 0; c.basis_grad && t < taps; ++t) ((T*)c.basis_grad)[own * taps + t] = add_lanes<T, kSize>(by_tap[t]);
    for (Index m = 0; c.harmonics_grad && m < count; ++m) ((T*)c.harmonics_grad)[own * count + m] = add_lanes<T, kSize>(by_moment[m]);
  }
}

// Takes the widest vector that divides a head. Full vectors also get loops of fixed length for the usual layers' calls.
template <class T, int kSize = kBytes>
void run_points(const PointCall& c) {
  if constexpr (kSize > sizeof(T)) {
    if (c.head_dim * sizeof(T) % kSize) return run_points<T, (kSize > 16 ? kSize / 2 : sizeof(T))>(c);
  }
  auto* work = point_heads<T, kSize, 0, 0>;
  if constexpr (kSize == kBytes && sizeof(T) == 4) {
    if (c.taps == 4 && c.moment_count == 25) work = point_heads<T, kSize, 4, 25>;
    if (c.taps == 4 && c.moment_count == 16) work = point_heads<T, kSize, 4, 16>;
    if (c.taps == 4 && c.moment_count == 9) work = point_heads<T, kSize, 4, 9>;
    if (c.taps == 4 && c.moment_count == 1) work = point_heads<T, kSize, 4, 1>;
    if (c.taps == 1 && c.moment_count == 1) work = point_heads<T, kSize, 1, 1>;
  }
  in_parallel(c.threads, [&](Index part) { work(c, part); });
}
