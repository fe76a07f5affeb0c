// What one thread can do with one side of a panel.
#pragma once

#include "table_gradient.h"

// A thread's own room for a panel's part of an operand.
template <class T>
struct Tile : Buffer<T> {
  const Strips<T> strips;
  explicit Tile(Index channels) : Buffer<T>(channels * kPanel<T>), strips(Strips<T>::from(this->get(), channels)) {
    clear(this->get(), channels * kPanel<T>);
  }
};

template <class T>
class SideWorker {
 public:
  Strips<T> inputs, sums;
  T* kept = nullptr;  // where the forward pass leaves this panel's projection for the backward pass, if it does
  TableGradient<T> table_grad;

  SideWorker(const Call& call, const Staging<T>& staging, Role role, Index part, const Panel<T>& panel)
      : table_grad(call, staging),
        in_(call.width_in),
        out_(call.width_out),
        staging_(staging),
        role_(role),
        part_(part),
        panel_(panel),
        gathered_(staging.width),
        to_scatter_(staging.width),
        packed_(has_table() && packs(call) ? std::make_unique<PackedOperands>(call) : nullptr) {}

  bool has_table() const { return staging_.side.table; }

  INLINE void begin_panel(bool needs_inputs) {
    const Index width = staging_.width;
    if (staging_.in_strips) {
      for (int v = 0; v < panel_.piece_count; ++v) {
        const Index offset = panel_.pieces[v].source[role_] * width;
        if (staging_.side.x) inputs.data[v] = staging_.inputs() + offset;
        if (staging_.side.sums) sums.data[v] = staging_.sums(part_) + offset;
      }
      return;
    }
    inputs = gathered_.strips, sums = to_scatter_.strips;
    if (staging_.side.x && needs_inputs) panel_.gather(role_, staging_.inputs(), staging_.stride, width, inputs);
    if (staging_.side.sums) clear(to_scatter_.get(), width * round_up(panel_.lanes, kLanes<T>));
  }

  INLINE void end_panel() const {
    if (staging_.in_strips || !staging_.side.sums) return;
    panel_.scatter_add(role_, sums, staging_.width, staging_.sums(part_), staging_.stride);
  }

  // Emits the channels [first, last) of inputs · table[row], or of the inputs if there is no table.
  template <int V, class Emit>
  INLINE void project(Index first, Index last, Emit emit) const {
    if (!has_table()) return read<V>(inputs, first, last, emit);
    auto multiply = [&](auto x, auto* table, Index steps, auto* ahead) LAMBDA {
      auto left = [x](Index k, int v) LAMBDA { return x.at(k, v); };
      auto right = [table, out = out_](Index k, Index n) LAMBDA { return table + k * out + n; };
      product<T, V>(left, right, steps, first, last, emit, ahead);
    };
    const T *table = matrix(panel_.row), *ahead = matrix(panel_.row_ahead);
    if constexpr (kCanPack<T>) {
      if (packed_ && packed_->for_tiles) {
        return by_tiles<V>(packed_->channels(inputs, V, 0, in_), packed_->by_input(table), in_ / 2, in_ / 2, first, last, emit);
      }
      if (packed_) return multiply(packed_->channels(inputs, V, 0, in_), packed_->by_input(table), in_ / 2, in_twos(ahead));
    }
    multiply(inputs, table, in_, ahead);
  }

  // As `project`, but from what the forward pass kept, if it did.
  template <int V, class Emit>
  INLINE void project_again(Index first, Index last, Emit emit) const {
    kept ? read<V>(Strips<T>::from(kept, out_), first, last, emit) : project<V>(first, last, emit);
  }

  // Emits every input channel of grad · table[row]ᵀ, summed over the output channels [first, last) alone.
  template <int V, class Emit>
  INLINE void project_back(const Strips<T> grad, Index first, Index last, Emit emit) const {
    auto multiply = [&](auto g, auto* table, Index stride, Index steps, auto* ahead) LAMBDA {
      auto left = [g](Index n, int v) LAMBDA { return g.at(n, v); };
      auto right = [table, stride](Index n, Index k) LAMBDA { return table + k * stride + n; };
      product<T, V>(left, right, steps, 0, in_, emit, ahead);
    };
    const T *table = matrix(panel_.row), *ahead = matrix(panel_.row_ahead) + first * in_;
    if constexpr (kCanPack<T>) {
      if (packed_) {
        const Strips<Packed> g = packed_->channels(grad, V, first, last);
        const Packed* matrix = packed_->by_output(table) + first / 2;
        if (packed_->for_tiles) return by_tiles<V>(g, matrix, out_ / 2, (last - first) / 2, 0, in_, emit);
        return multiply(g, matrix, out_ / 2, (last - first) / 2, in_twos(ahead));
      }
    }
    multiply(grad.from_channel(first), table + first, out_, last - first, ahead);
  }

  // Once `table_grad.next()` holds the panel's gradient.
  INLINE void add_table_grad() { table_grad.add(panel_, role_); }

 private:
  static const double* in_twos(const float* data) { return reinterpret_cast<const double*>(data); }  // only to prefetch
  const T* matrix(Index row) const { return static_cast<const T*>(staging_.side.table) + row * in_ * out_; }

  // `matrix` is [column][step], with columns `stride` apart.
  template <int V, class Emit>
  static INLINE void by_tiles(const Strips<Packed> x, const Packed* matrix, Index stride, Index steps, Index first, Index last, Emit emit) {
    auto left = [x](Index step, int v) LAMBDA { return x.at(step, v); };
    product_by_tiles<V>(left, [=](Index step, Index column) LAMBDA { return matrix + column * stride + step; }, steps, first, last, emit);
  }

  template <int V, class Emit>
  static INLINE void read(const Strips<T> from, Index first, Index last, Emit emit) {
    for (Index n = first; n < last; ++n) {
      UNROLL for (int v = 0; v < V; ++v) emit(n, v, load(from.at(n, v)));
    }
  }

  const Index in_, out_;
  const Staging<T>& staging_;
  const Role role_;
  const Index part_;
  const Panel<T>& panel_;
  const Tile<T> gathered_, to_scatter_;
  const std::unique_ptr<PackedOperands> packed_;  // if products are in bfloat16
};

// One thread's panel and tiles.
template <class T>
struct Worker {
  Panel<T> panel;
  const Index heads, head_dim, width_out;
  SideWorker<T> queries, keys;
  const Tile<T> projected, pairs_copy;
  T* pairs;  // the panel's scores or weights, as [head][lane]. A kernel's results replace its inputs.
  Index pairs_stride;

  Worker(const Call& call, const Staging<T>& staged_queries, const Staging<T>& staged_keys, Index part)
      : heads(call.heads),
        head_dim(call.width_out / call.heads),
        width_out(call.width_out),
        queries(call, staged_queries, kQueries, part, panel),
        keys(call, staged_keys, kKeys, part, panel),
        projected(call.width_out),
        pairs_copy(call.heads) {}

  T* pair_lanes(Index head, int vector) const { return pairs + head * pairs_stride + vector * kLanes<T>; }
};
