// out = scale · left · right + base_scale · base in float32, for processors on which PyTorch's library is slow.
// A block of `right` is packed to stay in the second cache, and a few rows of `left` at a time pass over it.
// Where it can, a thread keeps to its own tokens: on AMD, another core's cache can be further away than memory.
#pragma once

#include <deque>

#include "product.h"
#include "rows.h"
#include "transpose.h"

// (batch, rows, columns)
struct Matrices {
  SHARED(
    float* data;
    Index strides[3];
  )

  INLINE float* at(Index row, Index column) const { return data + row * strides[1] + column * strides[2]; }
};

struct MatmulCall {
  SHARED(
    Index batch, rows, columns, steps, threads;
    Index symmetric;  // the result is known to be, so half of it is copied
    double scale, base_scale;
    Matrices left, right;  // one of the last two strides is 1
    Matrices base, out;    // the last stride is 1. `base` may be null, or `out` itself.
  )

  bool valid() const {
    auto packed = [](const Matrices& x) { return x.strides[1] == 1 || x.strides[2] == 1; };
    return std::min({batch, rows, columns, steps, threads}) > 0 && (!symmetric || rows == columns) && packed(left) &&
           packed(right) && out.strides[2] == 1 && (!base.data || base.strides[2] == 1);
  }
};

class MatmulWorker {
 public:
  static constexpr int L = kLanes<float>, kRows = 6, kWide = kVectors * kColumns / kRows, kStrip = kWide * L;

  explicit MatmulWorker(const MatmulCall& call)
      : call_(call),
        most_steps_(evenly(call.steps, call.columns <= 128 ? 512 : 256)),
        most_columns_(round_up(evenly(call.columns, std::min<Index>(kBlock / most_steps_, 1024)), kStrip)),
        right_(padded(most_steps_) * most_columns_),
        left_(call.left.strides[2] == 1 ? 0 : padded(most_steps_) * kTurnedRows) {}

  void run(Index item, Index first_row, Index last_row, Index first_column, Index last_column) {
    Matrices left = call_.left, right = call_.right, base = call_.base;
    out_ = call_.out;
    for (Matrices* x : {&left, &right, &base, &out_}) x->data += x->data ? item * x->strides[0] : 0;
    for (column_ = first_column; column_ < last_column; column_ += most_columns_) {
      columns_ = std::min(most_columns_, last_column - column_);
      for (Index step = 0; step < call_.steps; step += most_steps_) {
        steps_ = std::min(most_steps_, call_.steps - step);
        base_ = step ? out_ : base, base_scale_ = step ? 1 : call_.base_scale;
        pack_right(right, step);
        left.strides[2] == 1 ? from_rows(left, step, first_row, last_row) : from_columns(left, step, first_row, last_row);
      }
    }
  }

  // Copies the lower triangle to the upper.
  void mirror(Index item) const {
    Matrices out = call_.out;
    out.data += item * out.strides[0];
    for (Index row = 0; row < call_.rows; row += L) {
      const Index rows = std::min<Index>(L, call_.rows - row);
      transpose<float>(rows, row, [=](Index i) { return out.at(row + i, 0); }, [=](Index j) { return out.at(j, row); });
      for (Index i = row; i < row + rows; ++i) {
        for (Index j = row; j < i; ++j) *out.at(j, i) = *out.at(i, j);
      }
    }
  }

 private:
  static constexpr Index kBlock = 1 << 16, kTurnedRows = 96, kAhead = 8;

  // The size of the fewest equal pieces that are no larger than `most`.
  static Index evenly(Index count, Index most) { return (count - 1) / ((count - 1) / most + 1) + 1; }

  // The steps between packed strips or groups. A power of two would put them all in one set of the first cache.
  static Index padded(Index steps) { return round_up(steps, 8) + 3; }

  static INLINE void prefetch(const float* from, Index count) {
    for (Index i = 0; i < count; i += 16) __builtin_prefetch(from + i);
  }

  // As [strip][step][column], with zeros past the last column.
  void pack_right(const Matrices right, Index first) const {
    const Index steps = steps_, apart = padded(steps), columns = columns_, whole = columns / kStrip * kStrip;
    float* const packed = right_.get();
    if (whole < columns) clear(packed + whole * apart, kStrip * steps);
    if (right.strides[2] != 1) {
      for (Index c = 0; c < columns; c += kStrip) {
        auto from = [=, column = column_ + c](Index i) { return right.at(first, column + i); };
        transpose<float>(std::min<Index>(kStrip, columns - c), steps, from, [=](Index s) { return packed + c * apart + s * kStrip; });
      }
      return;
    }
    for (Index s = 0; s < steps; ++s) {
      const float* from = right.at(first + s, column_);
      prefetch(from + kAhead * right.strides[1], columns);
      for (Index c = 0; c < whole; c += kStrip) {
        UNROLL for (int v = 0; v < kWide; ++v) store(packed + c * apart + s * kStrip + v * L, load(from + c + v * L));
      }
      if (whole < columns) std::copy(from + whole, from + columns, packed + whole * apart + s * kStrip);
    }
  }

  // Rows that are contiguous are read where they lie.
  void from_rows(const Matrices left, Index first, Index first_row, Index last_row) const {
    for (Index row = first_row; row < last_row; row += kRows) {
      const int rows = std::min<Index>(kRows, last_row - row);
      const float* lines[kRows];
      UNROLL for (int i = 0; i < kRows; ++i) lines[i] = left.at(row + std::min(i, rows - 1), first);
      across([&](Index step, Index i) LAMBDA { return lines[i] + step; }, row, rows, left.at(row + kRows, first), left.strides[1]);
    }
  }

  // Others are packed as [group of rows][step][row].
  void from_columns(const Matrices left, Index first, Index first_row, Index last_row) const {
    const Index steps = steps_, apart = padded(steps);
    float* const packed = left_.get();
    for (Index start = first_row; start < last_row; start += kTurnedRows) {
      const Index count = std::min(kTurnedRows, last_row - start), whole = count / kRows * kRows;
      for (Index s = 0; s < steps; ++s) {
        const float* from = left.at(start, first + s);
        prefetch(from + kAhead * left.strides[2], count + 15);
        for (Index r = 0; r < whole; r += kRows) std::memcpy(packed + r * apart + s * kRows, from + r, kRows * sizeof(float));
        for (int i = 0; whole < count && i < kRows; ++i) packed[whole * apart + s * kRows + i] = from[std::min(whole + i, count - 1)];
      }
      for (Index r = 0; r < count; r += kRows) {
        auto entries = [group = packed + r * apart](Index step, Index i) LAMBDA { return group + step * kRows + i; };
        across(entries, start + r, std::min<Index>(kRows, count - r), nullptr, 0);
      }
    }
  }

  // A group of rows against every strip. The next group, if given, is prefetched a row for each strip.
  template <class Entries>
  INLINE void across(Entries entries, Index row, int rows, const float* next, Index stride) const {
    const Index columns = call_.symmetric ? std::min(columns_, round_up(row + rows - column_, L)) : columns_;
    for (Index c = 0; c < columns; c += kStrip) {
      if (next && c < kRows * kStrip) prefetch(next + c / kStrip * stride, std::min<Index>(steps_, 128));
      tile<kWide>(entries, row, rows, c, std::min<Index>(kStrip, columns - c));
    }
  }

  template <int V, class Entries>
  INLINE void tile(Entries entries, Index row, int rows, Index c, int columns) const {
    if constexpr (V > 1) {
      if (columns <= (V - 1) * L) return tile<V - 1>(entries, row, rows, c, columns);
    }
    auto strip = [lines = right_.get() + c * padded(steps_)](Index step, int v) LAMBDA { return lines + step * kStrip + v * L; };
    float* const out = out_.at(row, column_ + c);
    UNROLL for (int i = 0; i < kRows; ++i) prefetch(out + i * out_.strides[1], V * L);
    Vec<float> sums[kRows][V];
    product_block<float, V, kRows>(strip, entries, steps_, 0, [&](Index i, int v, Vec<float> sum) LAMBDA { sums[i][v] = sum; });
    const float *const base = base_.data ? base_.at(row, column_ + c) : nullptr, scale = call_.scale, base_scale = base_scale_;
    const Index base_stride = base_.strides[1], out_stride = out_.strides[1];
    auto emit = [&](int i, auto lanes, Vec<float> sum) LAMBDA {
      lanes.put(out + i * out_stride, base ? sum * scale + lanes.get(base + i * base_stride) * base_scale : sum * scale);
    };
    if (rows == kRows && columns == V * L) {
      UNROLL for (int i = 0; i < kRows; ++i) {
        UNROLL for (int v = 0; v < V; ++v) emit(i, Lanes<true>{v * L, L}, sums[i][v]);
      }
      return;
    }
    float edge[kRows][V * L];
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int v = 0; v < V; ++v) store(edge[i] + v * L, sums[i][v]);
    }
    for (int i = 0; i < rows; ++i) along(columns, [&](auto lanes) LAMBDA { emit(i, lanes, load(edge[i] + lanes.first)); });
  }

  const MatmulCall& call_;
  const Index most_steps_, most_columns_;
  const Buffer<float> right_, left_;
  Matrices base_ = {}, out_ = {};
  float base_scale_ = 0;
  Index column_ = 0, columns_ = 0, steps_ = 0;  // of the packed block
};

// A weight's gradient: each thread sums over its own steps, and the sums are added in order.
inline void run_matmul_by_steps(const MatmulCall& call) {
  const Index threads = call.threads, size = call.rows * call.columns;
  const Buffer<float> sums((threads - 1) * size);
  std::vector<MatmulCall> calls(threads, call);
  std::deque<MatmulWorker> workers;
  for (Index part = 0; part < threads; ++part) {
    MatmulCall& own = calls[part];
    const Index first = call.steps * part / threads;
    own.steps = call.steps * (part + 1) / threads - first;
    own.left.data = call.left.at(0, first), own.right.data = call.right.at(first, 0);
    if (part) own.base = {}, own.out = {sums.get() + (part - 1) * size, {0, call.columns, 1}};
    workers.emplace_back(own);
  }
  in_parallel(threads, [&](Index part) { workers[part].run(0, 0, call.rows, 0, call.columns); });
  in_shares(call.rows, threads, [&](Index, Index first, Index last) {
    for (Index row = first; row < last; ++row) {
      float* const out = call.out.at(row, 0);
      for (Index part = 1; part < threads; ++part) {
        along(call.columns, [&](auto lanes) LAMBDA { lanes.put(out, lanes.get(out) + lanes.get(calls[part].out.at(row, 0))); });
      }
    }
  });
}

inline void run_matmul(const MatmulCall& call) {
  constexpr Index kEnough = 128;  // rows or steps for one thread
  const bool sums_tokens = call.batch == 1 && call.left.strides[2] != 1 && !call.symmetric;
  const bool few_sums = call.threads * call.rows * call.columns <= call.steps * (call.rows + call.columns);
  if (sums_tokens && few_sums && call.threads > 1 && call.steps >= kEnough * call.threads) return run_matmul_by_steps(call);
  const Index threads = call.threads, shared = call.batch % threads, own = call.batch - shared;
  std::deque<MatmulWorker> workers;
  for (Index part = 0; part < threads; ++part) workers.emplace_back(call);
  // The matrices that are left over are cut into rows or, if those are few, into the grid that packs the least.
  Index down = threads;
  auto cost = [&](Index parts) { return call.rows / parts + call.columns / (threads / parts); };
  for (Index parts = threads; parts > 0 && call.rows < kEnough * threads; --parts) {
    if (threads % parts == 0 && cost(parts) < cost(down)) down = parts;
  }
  auto edge = [](Index size, Index unit, Index part, Index parts) { return std::min(size, round_up(size * part / parts, unit)); };
  in_shares(own, threads, [&](Index part, Index first, Index last) {
    for (Index item = first; item < last; ++item) {
      workers[part].run(item, 0, call.rows, 0, call.columns);
      if (call.symmetric) workers[part].mirror(item);
    }
    auto row = [&](Index i) { return edge(call.rows, MatmulWorker::kRows, part % down + i, down); };
    auto column = [&](Index i) { return edge(call.columns, MatmulWorker::kStrip, part / down + i, threads / down); };
    for (Index item = own; item < call.batch; ++item) workers[part].run(item, row(0), row(1), column(0), column(1));
  });
  for (Index item = own; call.symmetric && item < call.batch; ++item) workers[0].mirror(item);
}
