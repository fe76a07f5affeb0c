// One decoding step of α in float32, whole: both branches' scores, the softmax, and both branches' values. A step is
// so little work that separate calls would cost more than the arithmetic.
#pragma once

#include "decoding.h"
#include "dense.h"

// The narrow views have one head. Each head of k and v serves `group` heads of q.
struct StepCall {
  SHARED(
    Index batch, heads, group, keys, head_dim, rank, rows, threads;
    double scale;
    const Index* key_rows;  // each key's row, or -1 if it does not attend
    const float *q_table, *k_table, *v_table;  // the first two may be null
    View q, k, v, narrow_q, narrow_k, narrow_v, allowed;
    View out, narrow_out;
  )

  bool valid() const {
    if (std::min({batch, heads, group, keys, head_dim, rank, threads}) < 1) return false;
    return std::all_of(key_rows, key_rows + keys, [this](Index row) { return row < rows; });
  }
};

INLINE float dot(const float* a, const float* b, Index count) {
  Vec<float> sums = {};
  Index i = 0;
  for (; i + kLanes<float> <= count; i += kLanes<float>) sums += load(a + i) * load(b + i);
  return std::inner_product(a + i, a + count, b + i, i ? total(sums) : 0.f);
}

INLINE void add_scaled(float* __restrict to, float factor, const float* __restrict from, Index count) {
  for (Index i = 0; i < count; ++i) to[i] += factor * from[i];
}

INLINE void prefetch(const float* from, Index count) {
  for (Index i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

// Threads take a share of the keys each, so that each table row is read once, and meet for the softmax.
inline void run_step(const StepCall& c) {
  constexpr Index kKeysWorthAThread = 64, kKeysAhead = 4;
  const Index width = c.heads * c.rank, inner = c.heads * c.head_dim, padded = round_up(c.keys, kLanes<float>);
  const Index parts = std::clamp<Index>(c.batch * c.keys / kKeysWorthAThread, 1, c.threads);
  const Index stride = round_up(2 * width + c.batch * (inner + width), 64);
  std::vector<float> scores(c.batch * c.heads * padded, kBlocked), scratch(parts * stride);

  // A step reads every matrix once, from main memory, and the processor's buffer prefetching stops at each page.
  auto each_pair = [&](std::initializer_list<const float*> tables, const View& dense, auto visit) {
    in_parallel(parts, [&](Index part) {
      for (Index j = c.keys * (part + 1) / parts - 1; j >= c.keys * part / parts; --j) {  // rows ascend
        const Index ahead = std::max<Index>(j - kKeysAhead, 0), row = c.key_rows[ahead];
        for (const float* table : tables) {
          if (table && row >= 0 && row != c.key_rows[j]) prefetch(table + row * width * width, width * width);
        }
        for (Index b = 0; b < c.batch && c.key_rows[j] >= 0; ++b) {
          for (Index h = 0; h < c.heads; ++h) prefetch(dense.line(b, h / c.group, ahead), c.head_dim);
          if (!c.allowed.data || c.allowed.line<unsigned char>(b, 0, 0)[j]) visit(b, j, scratch.data() + part * stride);
        }
      }
    });
  };
  auto project = [&](const float* x, const float* table, Index j, float* to) -> const float* {
    if (!table) return x;
    vector_times(x, table + c.key_rows[j] * width * width, width, width, to);
    return to;
  };

  each_pair({c.q_table, c.k_table}, c.k, [&](Index b, Index j, float* buffer) {
    const float* q = project(c.narrow_q.line(b, 0, 0), c.q_table, j, buffer);
    const float* k = project(c.narrow_k.line(b, 0, j), c.k_table, j, buffer + width);
    for (Index h = 0; h < c.heads; ++h) {
      const float both = dot(q + h * c.rank, k + h * c.rank, c.rank) + dot(c.q.line(b, h, 0), c.k.line(b, h / c.group, j), c.head_dim);
      scores[(b * c.heads + h) * padded + j] = both * float(c.scale);
    }
  });
  for (Index i = 0; i < c.batch * c.heads; ++i) softmax_in_place(scores.data() + i * padded, c.keys);
  each_pair({c.v_table}, c.v, [&](Index b, Index j, float* buffer) {
    const float* v = project(c.narrow_v.line(b, 0, j), c.v_table, j, buffer);
    float* sums = buffer + 2 * width + b * (inner + width);
    for (Index h = 0; h < c.heads; ++h) {
      const float weight = scores[(b * c.heads + h) * padded + j];
      add_scaled(sums + h * c.head_dim, weight, c.v.line(b, h / c.group, j), c.head_dim);
      add_scaled(sums + inner + h * c.rank, weight, v + h * c.rank, c.rank);
    }
  });
  for (Index b = 0; b < c.batch; ++b) {
    float* sums = scratch.data() + 2 * width + b * (inner + width);
    for (Index part = 1; part < parts; ++part) add_scaled(sums, 1, sums + part * stride, inner + width);
    std::copy_n(sums, inner, c.out.line(b, 0, 0));
    std::copy_n(sums + inner, width, c.narrow_out.line(b, 0, 0));
  }
}
