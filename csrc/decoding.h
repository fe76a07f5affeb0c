// Forward kernels for a handful of queries, as in decoding. A row then has too few pairs to fill a vector, so here
// the output channels fill it, and nothing is staged.
#pragma once

#include <numeric>

#include "schedule.h"
#include "threads.h"

inline bool few_queries(const Call& call) { return call.batch * call.queries.tokens <= 4; }

// y = x · matrix, two vectors at a time. It takes the widest vectors that fit, and lets the last ones overlap.
template <class T, int kSize = kBytes>
INLINE void vector_times(const T* x, const T* matrix, Index in, Index out, T* y) {
  using Line = typename Simd<T, kSize>::Unaligned;
  constexpr Index L = kSize / sizeof(T);
  if constexpr (L > 1) {
    if (out < L) return vector_times<T, kSize / 2>(x, matrix, in, out, y);
  }
  for (Index n = 0; n < out; n += 2 * L) {
    const Index a = std::min(n, out - L), b = std::min(n + L, out - L);
    typename Simd<T, kSize>::Vec first{}, second{};
    for (Index k = 0; k < in; ++k) {
      first += *reinterpret_cast<const Line*>(matrix + k * out + a) * x[k];
      second += *reinterpret_cast<const Line*>(matrix + k * out + b) * x[k];
    }
    *reinterpret_cast<Line*>(y + a) = first;
    *reinterpret_cast<Line*>(y + b) = second;
  }
}

// One token's vector for a row. If the side has a table, it is computed into `scratch`.
template <class T>
INLINE const T* pair_vector(const Call& call, const Side& side, Index row, Index sample, Index token, T* scratch) {
  const T* x = static_cast<const T*>(side.x) + (sample * side.tokens + token) * call.width(side);
  if (!side.table) return x;
  const T* matrix = static_cast<const T*>(side.table) + row * call.width_in * call.width_out;
  vector_times(x, matrix, call.width_in, call.width_out, scratch);
  return scratch;
}

// Scores if the call has pairs_out, else values.
template <class T>
void run_few_queries(const Call& call) {
  const std::vector<Index> cuts = partition(call);
  const Index parts = cuts.size() - 1, out = call.width_out, head_dim = out / call.heads;
  const Index plane = call.queries.tokens * call.keys.tokens, outputs = call.batch * call.queries.tokens * out;
  const Index stride = round_up(2 * out + outputs, 64);
  std::vector<T> scratch(parts * stride);  // for each thread: q, k or v, and its sums
  T* scores = static_cast<T*>(call.pairs_out);
  scores ? clear(scores, call.batch * call.heads * plane) : clear(static_cast<T*>(call.queries.sums), outputs);

  in_parallel(parts, [&](Index part) {
    T *own = scratch.data() + part * stride, *sums = own + 2 * out;
    auto one_pair = [&](Index row, Index b, Index query, Index key) {
      const T* other = pair_vector(call, call.keys, row, b, key, own + out);
      const T* q = scores ? pair_vector(call, call.queries, row, b, query, own) : nullptr;
      T* sum = sums + (b * call.queries.tokens + query) * out;
      for (Index h = 0; h < call.heads; ++h) {
        const Index place = (b * call.heads + h) * plane + query * call.keys.tokens + key, n = h * head_dim;
        if (scores) {
          scores[place] = std::inner_product(q + n, q + n + head_dim, other + n, T{});
        } else {
          const T weight = static_cast<const T*>(call.pairs_in)[place];
          for (Index d = n; d < n + head_dim; ++d) sum[d] += weight * other[d];
        }
      }
    };
    for (const Run* run = call.runs + cuts[part]; run != call.runs + cuts[part + 1]; ++run) {
      for (Index t = 0; t < run->length; ++t) {
        for (Index b = 0; b < call.batch; ++b) one_pair(run->row, b, run->query + t, run->key + t);
      }
    }
  });
  for (Index part = 0; !scores && part < parts; ++part) {
    for (Index i = 0; i < outputs; ++i) static_cast<T*>(call.queries.sums)[i] += scratch[part * stride + 2 * out + i];
  }
}
