// Plain attention in float32 for up to a few thousand keys. PyTorch's kernel spends much of its time around its products.
// A panel of queries fills the vector lanes, so the softmax needs no sum across lanes. Backward recomputes the weights.
#pragma once

#include <deque>

#include "product.h"
#include "softmax.h"
#include "threads.h"
#include "transpose.h"
#include "view.h"

struct AttentionCall {
  SHARED(
    Index batch, heads, queries, keys, head_dim, threads, causal;
    double scale;
    View q, k, v;
    View out;  // written forward. Backward: its gradient, read.
    View q_grad, k_grad, v_grad;
  )

  bool valid() const { return std::min({batch, heads, queries, keys, head_dim, threads}) > 0 && (!causal || queries == keys); }
};

class AttentionWorker {
 public:
  explicit AttentionWorker(const AttentionCall& call)
      : call_(call),
        width_(round_up(call.head_dim, L)),
        scale_(call.scale),
        k_(call.keys * width_),
        v_(call.keys * width_),
        weights_(call.keys * P),
        turned_(call.head_dim * P),
        lines_(P * width_),
        scores_grad_(call.q_grad.data ? call.keys * P : 0),
        k_grad_(call.q_grad.data ? call.keys * width_ : 0),
        v_grad_(call.q_grad.data ? call.keys * width_ : 0) {}

  // Forward, several workers may share a head: this one takes every `shares`-th panel, from panel `share` on.
  void run(Index b, Index h, Index share = 0, Index shares = 1) {
    b_ = b, h_ = h;
    const bool backward = call_.q_grad.data;
    call_.k.pack(b, h, 0, call_.keys, call_.head_dim, k_.get(), scale_);
    call_.v.pack(b, h, 0, call_.keys, call_.head_dim, v_.get());
    if (backward) clear(k_grad_.get(), call_.keys * width_), clear(v_grad_.get(), call_.keys * width_);
    Index panel = 0;
    for (first_ = 0; first_ < call_.queries; first_ += count_) {
      count_ = next_panel<float>(call_.queries - first_);
      if (panel++ % shares != share) continue;
      keys_ = call_.causal ? first_ + count_ : call_.keys;
      with_vectors<float>(count_, [&](auto vectors) { backward ? panel_backward<vectors()>() : panel_forward<vectors()>(); });
    }
    if (!backward) return;
    call_.k_grad.unpack(b, h, 0, call_.keys, call_.head_dim, k_grad_.get(), scale_);
    call_.v_grad.unpack(b, h, 0, call_.keys, call_.head_dim, v_grad_.get());
  }

 private:
  static constexpr int L = kLanes<float>, P = kPanel<float>;

  static INLINE auto lines_of(const float* panel) {
    return [panel](Index line, int v) LAMBDA { return panel + line * P + v * L; };
  }

  template <int V>
  void panel_forward() {
    Vec<float> inverse[V];
    exponentiate<V>(inverse);
    over_keys<V>(weights_.get(), v_.get(), inverse, call_.out);
  }

  template <int V>
  void panel_backward() {
    Vec<float> inverse[V], means[V] = {}, ones[V];
    exponentiate<V>(inverse);
    float *const weights = weights_.get(), *const grads = scores_grad_.get();
    against_keys<V>(call_.out, v_.get(), grads);
    each<V>(0, [&](Index at, int v) LAMBDA { means[v] += load(weights + at) * load(grads + at); });
    UNROLL for (int v = 0; v < V; ++v) means[v] *= inverse[v], ones[v] = Vec<float>{} + 1;
    each<V>(0, [&](Index at, int v) LAMBDA {
      const Vec<float> weight = load(weights + at) * inverse[v];
      store(weights + at, weight), store(grads + at, weight * (load(grads + at) - means[v]));
    });
    over_keys<V>(grads, k_.get(), ones, call_.q_grad);
    over_queries(grads, call_.q, k_grad_.get());
    over_queries(weights, call_.out, v_grad_.get());
  }

  // Leaves the softmax's numerators in weights_, and gives the inverse of each query's denominator.
  template <int V>
  INLINE void exponentiate(Vec<float> (&inverse)[V]) {
    float* const weights = weights_.get();
    against_keys<V>(call_.q, k_.get(), weights);
    const Vec<float> blocked = Vec<float>{} + kBlocked;
    each<V>(call_.causal ? first_ + 1 : keys_, [&](Index at, int v) LAMBDA {
      store(weights + at, lanes_between<float>(0, at / P - first_ - v * L) ? blocked : load(weights + at));
    });
    Vec<float> peaks[V], sums[V] = {};
    UNROLL for (int v = 0; v < V; ++v) peaks[v] = blocked;
    each<V>(0, [&](Index at, int v) LAMBDA { peaks[v] = load(weights + at) > peaks[v] ? load(weights + at) : peaks[v]; });
    each<V>(0, [&](Index at, int v) LAMBDA {
      const Vec<float> value = exp_negative(load(weights + at) - peaks[v]);
      store(weights + at, value), sums[v] += value;
    });
    UNROLL for (int v = 0; v < V; ++v) inverse[v] = 1 / sums[v];
  }

  // Visits each vector of a [key][query] buffer, from `key` on.
  template <int V, class Visit>
  INLINE void each(Index key, Visit visit) const {
    for (const Index stop = keys_; key < stop; ++key) {
      UNROLL for (int v = 0; v < V; ++v) visit(key * P + v * L, v);
    }
  }

  // pairs[key][query] = view[query] · keys[key]
  template <int V>
  void against_keys(const View& view, const float* keys, float* pairs) const {
    float* const turned = turned_.get();
    if (count_ < V * L) clear(turned, call_.head_dim * P);
    transpose<float>(count_, call_.head_dim, [&](Index i) { return view.line(b_, h_, first_ + i); }, [=](Index d) { return turned + d * P; });
    auto emit = [=](Index key, int v, Vec<float> sum) LAMBDA { store(pairs + key * P + v * L, sum); };
    auto entries = [keys, width = width_](Index d, Index key) LAMBDA { return keys + key * width + d; };
    product<float, V>(lines_of(turned), entries, call_.head_dim, 0, keys_, emit);
  }

  // view[query] = factors[query] · Σ_key pairs[key][query] · keys[key]
  template <int V>
  void over_keys(const float* pairs, const float* keys, const Vec<float> (&factors)[V], const View& view) const {
    float* const turned = turned_.get();
    auto emit = [&](Index d, int v, Vec<float> sum) LAMBDA { store(turned + d * P + v * L, sum * factors[v]); };
    auto entries = [keys, width = width_](Index key, Index d) LAMBDA { return keys + key * width + d; };
    product<float, V>(lines_of(pairs), entries, keys_, 0, call_.head_dim, emit);
    transpose<float>(call_.head_dim, count_, [=](Index d) { return turned + d * P; }, [&](Index i) { return view.line(b_, h_, first_ + i); });
  }

  // sums[key] += Σ_query pairs[key][query] · view[query]
  void over_queries(const float* pairs, const View& view, float* sums) const {
    view.pack(b_, h_, first_, count_, call_.head_dim, lines_.get());
    multiply<true>(lines_.get(), width_, width_, pairs, 1, P, count_, keys_, sums);
  }

  const AttentionCall& call_;
  const Index width_;  // head_dim, padded to whole vectors
  const float scale_;
  const Buffer<float> k_, v_, weights_, turned_, lines_, scores_grad_, k_grad_, v_grad_;
  Index b_ = 0, h_ = 0, first_ = 0, count_ = 0, keys_ = 0;  // the panel's queries, and how many keys they see
};

inline void run_attention(const AttentionCall& call) {
  const Index items = call.batch * call.heads, parts = std::min(call.threads, items);
  std::deque<AttentionWorker> workers;
  for (Index part = 0; part < parts; ++part) workers.emplace_back(call);
  const Index unshared = call.q_grad.data ? items : items / parts * parts;  // forward, all share the heads left over
  in_parallel(parts, [&](Index part) {
    for (Index item = unshared * part / parts; item < unshared * (part + 1) / parts; ++item) {
      workers[part].run(item / call.heads, item % call.heads);
    }
    for (Index item = unshared; item < items; ++item) workers[part].run(item / call.heads, item % call.heads, part, parts);
  });
}
