// One decoding step of α in float32, whole: both branches' scores, the softmax, and both branches' values. A step is
// so little work that separate calls would cost more than the arithmetic.
#pragma once

#include "decoding.h"
#include "dense.h"
#include "threads.h"

// The narrow views have one head. Each head of k and v serves `group` heads of q. Python fills it in by position.
struct StepCall {
  SHARED(
    Index batch, heads, group, keys, head_dim, rank, rows, threads;
    double scale;
    const Index* key_rows;  // each key's row, or -1 if it does not attend
    const float *q_table, *k_table, *v_table;  // the first two may be null
    View q, narrow_q, k, narrow_k, v, narrow_v, out, narrow_out, allowed;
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
// Under clip or log sharing the oldest keys all have one row. Its K matrix is moved to each head's query, and its V
// matrix is applied to each head's sum, so those keys are never projected.
inline void run_step(const StepCall& c) {
  constexpr Index kKeysWorthAThread = 64, kKeysAhead = 4, kFewestFar = 4;
  const Index width = c.heads * c.rank, inner = c.heads * c.head_dim, padded = round_up(c.keys, kLanes<float>);
  const Index parts = std::clamp<Index>(c.batch * c.keys / kKeysWorthAThread, 1, c.threads);
  const Index alike = std::find_if(c.key_rows, c.key_rows + c.keys, [&](Index row) { return row != c.key_rows[0]; }) - c.key_rows;
  const Index far = alike >= kFewestFar && c.key_rows[0] >= 0 ? alike : 0, far_width = far ? c.heads * width : 0;
  const Index sum_width = inner + width + far_width, stride = round_up(2 * width + c.batch * sum_width, 64);
  std::vector<float> scores(c.batch * c.heads * padded, kBlocked), scratch(parts * stride), moved(c.batch * far_width);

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

  const Index far_scores = c.k_table ? far : 0;
  for (Index b = 0; b < c.batch && far_scores; ++b) {
    const float* q = project(c.narrow_q.line(b, 0, 0), c.q_table, 0, scratch.data());
    for (Index h = 0; h < c.heads; ++h) {
      const float* columns = c.k_table + c.key_rows[0] * width * width + h * c.rank;
      for (Index i = 0; i < width; ++i) moved[b * far_width + h * width + i] = dot(q + h * c.rank, columns + i * width, c.rank);
    }
  }
  each_pair({c.q_table, c.k_table}, c.k, [&](Index b, Index j, float* buffer) {
    const bool is_far = j < far_scores;
    const float* q = is_far ? moved.data() + b * far_width : project(c.narrow_q.line(b, 0, 0), c.q_table, j, buffer);
    const float* k = project(c.narrow_k.line(b, 0, j), is_far ? nullptr : c.k_table, j, buffer + width);
    for (Index h = 0; h < c.heads; ++h) {
      const float narrow = is_far ? dot(q + h * width, k, width) : dot(q + h * c.rank, k + h * c.rank, c.rank);
      const float dense = dot(c.q.line(b, h, 0), c.k.line(b, h / c.group, j), c.head_dim);
      scores[(b * c.heads + h) * padded + j] = (narrow + dense) * float(c.scale);
    }
  });
  for (Index i = 0; i < c.batch * c.heads; ++i) softmax_in_place(scores.data() + i * padded, c.keys);
  each_pair({c.v_table}, c.v, [&](Index b, Index j, float* buffer) {
    const float* v = project(c.narrow_v.line(b, 0, j), j < far ? nullptr : c.v_table, j, buffer);
    float* sums = buffer + 2 * width + b * sum_width;
    for (Index h = 0; h < c.heads; ++h) {
      const float weight = scores[(b * c.heads + h) * padded + j];
      add_scaled(sums + h * c.head_dim, weight, c.v.line(b, h / c.group, j), c.head_dim);
      if (j < far) add_scaled(sums + inner + width + h * width, weight, v, width);
      else add_scaled(sums + inner + h * c.rank, weight, v + h * c.rank, c.rank);
    }
  });
  for (Index b = 0; b < c.batch; ++b) {
    float* sums = scratch.data() + 2 * width + b * sum_width;
    for (Index part = 1; part < parts; ++part) add_scaled(sums, 1, sums + part * stride, sum_width);
    for (Index h = 0; h < c.heads && far; ++h) {
      const float* columns = c.v_table + c.key_rows[0] * width * width + h * c.rank;
      for (Index i = 0; i < width; ++i) add_scaled(sums + inner + h * c.rank, sums[inner + width + h * width + i], columns + i * width, c.rank);
    }
    std::copy_n(sums, inner, c.out.line(b, 0, 0));
    std::copy_n(sums + inner, width, c.narrow_out.line(b, 0, 0));
  }
}

// The step with α's four projections around it. The newest key and value go to the last place of `step`'s views.
struct LayerStepCall {
  SHARED(
    StepCall step;  // without its queries and outputs
    Index dim;
    const float *x, *proj, *down, *up, *out, *bias;  // x is (batch, dim), and the rest are as in nn.Linear
    float* y;
  )
};

// Calls emit(b, n, x[b] · weight[n]) for the rows [first, last).
template <class Emit>
INLINE void linear(const float* x, Index batch, Index in, const float* weight, Index first, Index last, Emit emit) {
  const Index ahead = 1024 / in + 1;
  for (Index n = first; n < last; ++n) {
    prefetch(weight + std::min(n + ahead, last - 1) * in, in);
    for (Index b = 0; b < batch; ++b) emit(b, n, dot(x + b * in, weight + n * in, in));
  }
}

inline void run_layer_step(const LayerStepCall& c) {
  StepCall s = c.step;
  const Index width = s.heads * s.rank, inner = s.heads * s.head_dim, kv_inner = inner / s.group, newest = s.keys - 1;
  const Index parts = std::clamp<Index>(c.dim * inner / 16384, 1, s.threads);
  std::vector<float> scratch(2 * s.batch * (inner + width));
  float *q = scratch.data(), *dense = q + s.batch * inner, *narrow_q = dense + s.batch * inner;
  float* narrow = narrow_q + s.batch * width;
  s.q = {q, {inner, s.head_dim, 0}, false}, s.narrow_q = {narrow_q, {width, 0, 0}, false};
  s.out = {dense, {inner, 0, 0}, false}, s.narrow_out = {narrow, {width, 0, 0}, false};
  auto shared = [&](Index part, const float* x, Index in, const float* weight, Index rows, auto emit) {
    linear(x, s.batch, in, weight, rows * part / parts, rows * (part + 1) / parts, emit);
  };

  in_parallel(parts, [&](Index part) {
    shared(part, c.x, c.dim, c.proj, inner + 2 * kv_inner, [&](Index b, Index n, float value) {
      const Index i = (n - inner) % kv_inner;
      if (n < inner) q[b * inner + n] = value;
      else (n < inner + kv_inner ? s.k : s.v).line(b, i / s.head_dim, newest)[i % s.head_dim] = value;
    });
    shared(part, c.x, c.dim, c.down, 3 * width, [&](Index b, Index n, float value) {
      (n < width ? s.narrow_q : n < 2 * width ? s.narrow_k : s.narrow_v).line(b, 0, newest)[n % width] = value;
    });
  });
  run_step(s);
  linear(narrow, s.batch, width, c.up, 0, inner, [&](Index b, Index n, float up) {
    dense[b * inner + n] = (dense[b * inner + n] + up) / 2;
  });
  in_parallel(parts, [&](Index part) {
    shared(part, dense, inner, c.out, c.dim, [&](Index b, Index n, float y) { c.y[b * c.dim + n] = y + c.bias[n]; });
  });
}
