// The one matrix product behind every kernel. The left operand fills the vector lanes and the right one is broadcast
// an entry at a time, so a table is read where it lies, straight or transposed, at any width.
#pragma once

#include "bfloat16.h"

template <class T> INLINE Vec<T> multiply_add(Vec<T> sum, Vec<T> lanes, T entry) { return sum + lanes * entry; }

// A product has few registers to spare. Unless each sum is finished in turn, Clang 19, GCC 16 and GCC for NEON load the
// next entries early and spill sums. With Clang 19 and AVX2 that makes the full layer 1.7 times as slow.
template <class Sum>
INLINE void finish([[maybe_unused]] Sum& sum) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(sum));
#elif defined(__AVX2__) && !defined(__AVX512F__) && (defined(__clang__) || __GNUC__ > 12)
  asm volatile("" : "+x"(sum));
#endif
}

template <class T, int V, int N, class Left, class Right, class Emit, class... Ahead>
INLINE void product_block(Left left, Right right, Index steps, Index column, Emit emit, Ahead... ahead) {
  Vec<T> sums[N][V] = {};
#pragma GCC unroll 2
  for (Index step = 0; step < steps; ++step) {
    decltype(load(left(0, 0))) vectors[V];
    UNROLL for (int v = 0; v < V; ++v) vectors[v] = load(left(step, v));
    (__builtin_prefetch(ahead + column * steps + step * N, 0, 2), ...);
    UNROLL for (int n = 0; n < N; ++n) {
      const auto entry = *right(step, column + n);
      UNROLL for (int v = 0; v < V; ++v) sums[n][v] = multiply_add(sums[n][v], vectors[v], entry);
      UNROLL for (int v = 0; v < V; ++v) finish(sums[n][v]);
    }
  }
  UNROLL for (int n = 0; n < N; ++n) {
    UNROLL for (int v = 0; v < V; ++v) emit(column + n, v, sums[n][v]);
  }
}

// Calls emit(column, v, Σ_step left(step, v) · right(step, column)) for V vectors and all columns in [first, last).
// `left` and `right` give addresses. As many entries as the product reads are prefetched from `ahead`, if it is given.
template <class T, int V, class Left, class Right, class Emit, class... Ahead>
INLINE void product(Left left, Right right, Index steps, Index first, Index last, Emit emit, Ahead... ahead) {
  for (; first + kColumns <= last; first += kColumns) {
    product_block<T, V, kColumns>(left, right, steps, first, emit, ahead...);
  }
  if (first + kColumns / 2 <= last) {
    product_block<T, V, kColumns / 2>(left, right, steps, first, emit, ahead...);
    first += kColumns / 2;
  }
  for (; first < last; ++first) product_block<T, V, 1>(left, right, steps, first, emit, ahead...);
}

// Calls body with the number of vectors that `lanes` fill, up to kVectors, as a constant.
template <class T, class Body>
INLINE void with_vectors(Index lanes, Body body) {
  static_assert(kVectors == 3);
  if (lanes > 2 * kLanes<T>) body(std::integral_constant<int, 3>{});
  else if (lanes > kLanes<T>) body(std::integral_constant<int, 2>{});
  else body(std::integral_constant<int, 1>{});
}

// How many of the remaining lanes the next product takes. Four vectors go as two and two, since one alone is slow.
template <class T>
INLINE Index next_panel(Index lanes) {
  if (round_up(lanes, kLanes<T>) == 4 * kLanes<T>) return 2 * kLanes<T>;
  return lanes < kPanel<T> ? lanes : kPanel<T>;
}

// out[column][lane] = Σ_step left[step][lane] · right[step][column]. `left` and `out` have lines `stride` apart.
template <bool kAdd>
void multiply(const float* left, Index stride, Index lanes, const float* right, Index step_stride, Index column_stride,
              Index steps, Index columns, float* out) {
  for (Index lane = 0, taken; lane < lanes; lane += taken) {
    taken = next_panel<float>(lanes - lane);
    with_vectors<float>(taken, [&](auto vectors) LAMBDA {
      auto lines = [=](Index step, int v) LAMBDA { return left + step * stride + lane + v * kLanes<float>; };
      auto entries = [=](Index step, Index column) LAMBDA { return right + step * step_stride + column * column_stride; };
      auto emit = [=](Index column, int v, Vec<float> sum) LAMBDA {
        float* to = out + column * stride + lane + v * kLanes<float>;
        kAdd ? add_to(to, sum) : store(to, sum);
      };
      product<float, vectors()>(lines, entries, steps, 0, columns, emit);
    });
  }
}
