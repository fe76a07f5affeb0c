// The four kernels, each for one panel of V vectors. Heads are channels and pairs are lanes, so a head's dot product
// never sums across a vector.
#pragma once

#include "worker.h"

// Emits the side's projection, each head times its lanes of the panel's weights.
template <class T, int V, class Emit>
INLINE void project_weighted(const Worker<T>& w, const SideWorker<T>& side, Emit emit) {
  for (Index h = 0; h < w.heads; ++h) {
    auto weigh = [emit, weights = w.pair_lanes(h, 0)](Index n, int v, Vec<T> value) LAMBDA {
      emit(n, v, value * load(weights + v * kLanes<T>));
    };
    side.template project_again<V>(h * w.head_dim, (h + 1) * w.head_dim, weigh);
  }
}

template <class T>
INLINE auto storing(const Strips<T> to) {
  return [to](Index n, int v, Vec<T> value) LAMBDA { store(to.at(n, v), value); };
}

template <class T>
INLINE auto adding(const Strips<T> to) {
  return [to](Index n, int v, Vec<T> value) LAMBDA { add_to(to.at(n, v), value); };
}

struct ScoresForward {
  static constexpr bool kReadsKept = false;

  template <class T, int V>
  static void run(Worker<T>& w) {
    const Strips<T> q = w.queries.kept ? Strips<T>::from(w.queries.kept, w.width_out) : w.projected.strips;
    w.queries.template project<V>(0, w.width_out, storing(q));
    if (w.keys.kept) w.keys.template project<V>(0, w.width_out, storing(Strips<T>::from(w.keys.kept, w.width_out)));
    for (Index h = 0; h < w.heads; ++h) {
      Vec<T> scores[V] = {};
      auto dot = [q, &scores](Index n, int v, Vec<T> k) LAMBDA { scores[v] += k * load(q.at(n, v)); };
      w.keys.template project_again<V>(h * w.head_dim, (h + 1) * w.head_dim, dot);
      UNROLL for (int v = 0; v < V; ++v) store(w.pair_lanes(h, v), scores[v]);
    }
  }
};

struct ScoresBackward {
  static constexpr bool kReadsKept = true;

  template <class T, int V>
  static void run(Worker<T>& w) {
    one_side<T, V>(w, w.queries, w.keys);
    one_side<T, V>(w, w.keys, w.queries);
  }

  // A side's gradient is the other side's projection times the scores' gradient.
  template <class T, int V>
  static void one_side(const Worker<T>& w, SideWorker<T>& side, const SideWorker<T>& other) {
    if (!side.has_table()) return project_weighted<T, V>(w, other, adding(side.sums));
    const Strips<T> grad = side.table_grad.next();
    project_weighted<T, V>(w, other, storing(grad));
    if (other.kept) {  // meanwhile, fetch the next panel's
      const Strips<T> sums = side.sums, next = Strips<T>::from(other.kept + w.width_out * kPanel<T>, w.width_out);
      side.template project_back<V>(grad, 0, w.width_out, [sums, next](Index k, int v, Vec<T> value) LAMBDA {
        __builtin_prefetch(next.at(k, v), 0, 2);
        add_to(sums.at(k, v), value);
      });
    } else {
      side.template project_back<V>(grad, 0, w.width_out, adding(side.sums));
    }
    side.add_table_grad();
  }
};

struct ValuesForward {
  static constexpr bool kReadsKept = false;

  template <class T, int V>
  static void run(Worker<T>& w) {
    project_weighted<T, V>(w, w.keys, adding(w.queries.sums));
  }
};

// The queries' input is the output's gradient g. Per head, g · tableᵀ gives both the weights' and the input's
// gradient, so the values are never recomputed.
struct ValuesBackward {
  static constexpr bool kReadsKept = false;

  template <class T, int V>
  static void run(Worker<T>& w) {
    const Strips<T> x = w.keys.inputs, x_grad = w.keys.sums, grad = w.queries.inputs, weighted = w.keys.table_grad.next();
    for (Index h = 0; h < w.heads; ++h) {
      const Index first = h * w.head_dim, last = first + w.head_dim;
      Vec<T> weight[V], weights_grad[V] = {};
      UNROLL for (int v = 0; v < V; ++v) weight[v] = load(w.pair_lanes(h, v));
      for (Index n = first; n < last; ++n) {
        UNROLL for (int v = 0; v < V; ++v) store(weighted.at(n, v), load(grad.at(n, v)) * weight[v]);
      }
      w.keys.template project_back<V>(grad, first, last, [&](Index k, int v, Vec<T> back) LAMBDA {
        weights_grad[v] += back * load(x.at(k, v));
        add_to(x_grad.at(k, v), back * weight[v]);
      });
      UNROLL for (int v = 0; v < V; ++v) store(w.pair_lanes(h, v), weights_grad[v]);
    }
    w.keys.add_table_grad();
  }
};
