// What one thread can do with one side of a panel.
#pragma once

#include "product.h"
#include "staging.h"

template <class T>
struct Tile : Buffer<T> {
  explicit Tile(Index channels) : Buffer<T>(channels * kPanel<T>) { clear(this->get(), channels * kPanel<T>); }
};

template <class T> INLINE T* at(T* tile, Index channel, int vector = 0) {
  return tile + channel * kPanel<T> + vector * kLanes<T>;
}

template <class T>
class SideWorker {
 public:
  const Tile<T> inputs, outputs;  // before and after the table

  SideWorker(const Call& call, const Staging<T>& staging, Role role, Index part, const Panel<T>& panel)
      : inputs(staging.width),
        outputs(call.width_out),
        in_(call.width_in),
        out_(call.width_out),
        staging_(staging),
        role_(role),
        part_(part),
        panel_(panel),
        table_grad_(staging.side.table_grad ? out_ * staging.line_stride : 0) {}

  bool has_table() const { return staging_.side.table; }

  void gather() const { panel_.gather(role_, staging_.channels(), staging_.stride, staging_.width, inputs.get()); }

  void scatter_add(const T* tile) const {
    panel_.scatter_add(role_, tile, staging_.width, staging_.sums(part_), staging_.stride);
  }

  // Emits the channels [first, last) of inputs · table[row], or of the inputs if there is no table.
  template <int V, class Emit>
  INLINE void project(Index first, Index last, Emit emit) const {
    const T* x = inputs.get();
    if (has_table()) {
      auto left = [x](Index k) LAMBDA { return at(x, k); };
      return product<T, V>(left, {matrix(panel_.row), out_, 1, matrix(panel_.row_ahead)}, in_, first, last, emit);
    }
    for (Index n = first; n < last; ++n) {
      UNROLL for (int v = 0; v < V; ++v) emit(n, v, load(at(x, n, v)));
    }
  }

  // Emits every input channel of grad · table[row]ᵀ, summed over the output channels [first, last) alone.
  template <int V, class Emit>
  INLINE void project_back(const T* grad, Index first, Index last, Emit emit) const {
    auto left = [grad, first](Index n) LAMBDA { return at(grad, first + n); };
    const Matrix<T> right{matrix(panel_.row) + first, 1, out_, matrix(panel_.row_ahead) + first * in_};
    product<T, V>(left, right, last - first, 0, in_, emit);
  }

  // Sums inputsᵀ · grad over the row's panels. Input channels fill the lanes here, so the sum is kept transposed.
  void add_table_grad(const T* grad) const {
    const Index stride = staging_.line_stride, lanes = panel_.lanes;
    const T* lines[kPanel<T>];
    for (int m = 0; m < lanes; ++m) lines[m] = staging_.lines() + panel_.source[role_][m] * stride;
    const T* next_lines = lines[lanes - 1] + stride;  // where the next panel starts, if the run goes on
    for (Index k = 0; k < stride; k += kPanel<T>) {
      T* sums = table_grad_.get() + k;
      with_vectors<T>(stride - k, [&](auto vectors) LAMBDA {
        auto left = [&lines, k](Index m) LAMBDA { return lines[m] + k; };
        auto emit = [sums, stride](Index n, int v, Vec<T> sum) LAMBDA { add_to(sums + n * stride + v * kLanes<T>, sum); };
        product<T, vectors()>(left, {grad, 1, kPanel<T>, next_lines}, lanes, 0, out_, emit);
      });
    }
  }

  void begin_row(bool first_block) const {
    if (!staging_.side.table_grad) return;
    if (first_block) return clear(table_grad_.get(), out_ * staging_.line_stride);
    transpose<T>(in_, out_, stored_lines(), summed_lines());
  }

  void end_row() const {
    if (staging_.side.table_grad) transpose<T>(out_, in_, summed_lines(), stored_lines());
  }

 private:
  const T* matrix(Index row) const { return static_cast<const T*>(staging_.side.table) + row * in_ * out_; }

  auto stored_lines() const {
    T* stored = static_cast<T*>(staging_.side.table_grad) + panel_.row * in_ * out_;
    return [stored, stride = out_](Index k) { return stored + k * stride; };
  }
  auto summed_lines() const {
    return [sums = table_grad_.get(), stride = staging_.line_stride](Index n) { return sums + n * stride; };
  }

  const Index in_, out_;
  const Staging<T>& staging_;
  const Role role_;
  const Index part_;
  const Panel<T>& panel_;
  const Buffer<T> table_grad_;
};

// One thread's panel and tiles.
template <class T>
struct Worker {
  Panel<T> panel;
  const Index heads, head_dim, width_in;
  const SideWorker<T> queries, keys;
  const Tile<T> pairs_in, pairs_out, x_grad;  // the first two are [head][lane]

  Worker(const Call& call, const Staging<T>& staged_queries, const Staging<T>& staged_keys, Index part)
      : heads(call.heads),
        head_dim(call.width_out / call.heads),
        width_in(call.width_in),
        queries(call, staged_queries, kQueries, part, panel),
        keys(call, staged_keys, kKeys, part, panel),
        pairs_in(call.heads),
        pairs_out(call.heads),
        x_grad(call.width_in) {}
};
