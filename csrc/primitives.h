// The four kernels, each for one panel of V vectors whose inputs are gathered. Heads are channels and pairs are
// lanes, so a head's dot product never sums across a vector.
#pragma once

#include "worker.h"

// Sets the side's outputs to its projection, each head times its lanes of `factors`.
template <class T, int V>
void project_scaled(const Worker<T>& w, const SideWorker<T>& side, const T* factors) {
  T* out = side.outputs.get();
  for (Index h = 0; h < w.heads; ++h) {
    side.template project<V>(h * w.head_dim, (h + 1) * w.head_dim, [=](Index n, int v, Vec<T> value) LAMBDA {
      store(at(out, n, v), value * load(at(factors, h, v)));
    });
  }
}

struct ScoresForward {
  template <class T, int V>
  static void run(const Worker<T>& w) {
    T* q = w.queries.outputs.get();
    auto keep_q = [q](Index n, int v, Vec<T> value) LAMBDA { store(at(q, n, v), value); };
    w.queries.template project<V>(0, w.heads * w.head_dim, keep_q);
    for (Index h = 0; h < w.heads; ++h) {
      Vec<T> scores[V] = {};
      auto dot = [q, &scores](Index n, int v, Vec<T> k) LAMBDA { scores[v] += k * load(at(q, n, v)); };
      w.keys.template project<V>(h * w.head_dim, (h + 1) * w.head_dim, dot);
      UNROLL for (int v = 0; v < V; ++v) store(at(w.pairs_out.get(), h, v), scores[v]);
    }
  }
};

struct ScoresBackward {
  template <class T, int V>
  static void run(const Worker<T>& w) {
    one_side<T, V>(w, w.queries, w.keys);
    one_side<T, V>(w, w.keys, w.queries);
  }

  // A side's gradient is the other side's projection, recomputed, times the scores' gradient.
  template <class T, int V>
  static void one_side(const Worker<T>& w, const SideWorker<T>& side, const SideWorker<T>& other) {
    project_scaled<T, V>(w, other, w.pairs_in.get());
    const T* grad = other.outputs.get();
    if (!side.has_table()) return side.scatter_add(grad);
    T* x_grad = w.x_grad.get();
    auto keep_grad = [x_grad](Index k, int v, Vec<T> value) LAMBDA { store(at(x_grad, k, v), value); };
    side.template project_back<V>(grad, 0, w.heads * w.head_dim, keep_grad);
    side.scatter_add(x_grad);
    side.add_table_grad(grad);
  }
};

struct ValuesForward {
  template <class T, int V>
  static void run(const Worker<T>& w) {
    project_scaled<T, V>(w, w.keys, w.pairs_in.get());
    w.queries.scatter_add(w.keys.outputs.get());
  }
};

// The queries' input is the output's gradient g. Per head, g · tableᵀ gives both the weights' and the input's
// gradient, so the values are never recomputed.
struct ValuesBackward {
  template <class T, int V>
  static void run(const Worker<T>& w) {
    const T *x = w.keys.inputs.get(), *weights = w.pairs_in.get();
    T *grad = w.queries.inputs.get(), *x_grad = w.x_grad.get();
    clear(x_grad, w.width_in * kPanel<T>);
    for (Index h = 0; h < w.heads; ++h) {
      const Index first = h * w.head_dim, last = first + w.head_dim;
      Vec<T> weight[V], weights_grad[V] = {};
      UNROLL for (int v = 0; v < V; ++v) weight[v] = load(at(weights, h, v));
      w.keys.template project_back<V>(grad, first, last, [&](Index k, int v, Vec<T> back) LAMBDA {
        weights_grad[v] += back * load(at(x, k, v));
        add_to(at(x_grad, k, v), back * weight[v]);
      });
      UNROLL for (int v = 0; v < V; ++v) store(at(w.pairs_out.get(), h, v), weights_grad[v]);
      for (Index n = first; n < last; ++n) {
        UNROLL for (int v = 0; v < V; ++v) store(at(grad, n, v), load(at(grad, n, v)) * weight[v]);
      }
    }
    w.keys.scatter_add(x_grad);
    w.keys.add_table_grad(grad);
  }
};
