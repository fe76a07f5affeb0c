// Plain attention, summed in float32. PyTorch's kernel spends much of its time around its products.
// A panel of queries fills the vector lanes, so the softmax needs no sum across lanes. It meets only the keys that it can
// reach, a tile at a time, under a running softmax. Backward recomputes the weights.
#pragma once

#include <deque>
#include <utility>

#include "product.h"
#include "softmax.h"
#include "threads.h"
#include "transpose.h"
#include "view.h"

struct AttentionCall {
  SHARED(
    Index batch, heads, queries, keys, head_dim, threads;
    Index behind, ahead;  // query i sees the keys from i − behind to i + ahead
    double scale;
    const Index* documents;  // (batch, tokens) or null. Each run of equal numbers is an attention of its own.
    const bool* present;     // (batch, keys), or null for all
    float* softmax;  // (batch, heads, 2, queries): each query's top score and inverse denominator. Forward it may be null.
    View q, k, v, out;
    View out_grad, q_grad, k_grad, v_grad;  // backward
  )

  bool backward() const { return out_grad.data; }

  bool valid() const {
    if (std::min({batch, heads, queries, keys, head_dim, threads}) < 1 || std::min(behind, ahead) < 0) return false;
    return (softmax || !backward()) && (queries == keys || (!documents && behind >= queries && ahead >= keys));
  }
};

// One sample's queries and keys, or one document's.
struct Sequence {
  Index sample, start, queries, keys;

  // Calls visit(first query, queries, first key, one past the last key) for each panel, counting from `start`.
  template <class Visit>
  INLINE void each_panel(const AttentionCall& call, Visit visit) const {
    for (Index first = 0, count; first < queries; first += count) {
      count = next_panel<float>(queries - first);
      visit(first, count, std::max<Index>(first - call.behind, 0), std::min(first + count + call.ahead, keys));
    }
  }

  static Index cost(Index low, Index high) { return high - low + kPanel<float>; }
};

class AttentionWorker {
 public:
  AttentionWorker(const AttentionCall& call, Index most_keys)
      : call_(call),
        width_(round_up(call.head_dim, L)),
        k_(most_keys * width_),
        v_(most_keys * width_),
        k_grad_(call.backward() ? most_keys * width_ : 0),
        v_grad_(call.backward() ? most_keys * width_ : 0),
        weights_(kTile * P),
        scores_grad_(kTile * P),
        q_(width_),
        out_grad_(width_),
        result_(width_),
        fetcher_(call.head_dim) {}

  // Takes the panels whose cost starts in [from, to). Backward that must be all of them.
  void run(const Sequence& sequence, const Sequence& next, Index h, Index from, Index to) {
    b_ = sequence.sample, h_ = h, start_ = sequence.start;
    const Index keys = sequence.keys, head_dim = call_.head_dim;
    const bool backward = call_.backward();
    call_.k.pack(b_, h, start_, keys, head_dim, k_.get(), call_.scale * kLog2E);  // so scores are powers of two
    call_.v.pack(b_, h, start_, keys, head_dim, v_.get());
    if (backward) clear(k_grad_.get(), keys * width_), clear(v_grad_.get(), keys * width_);
    Index spent = 0;
    sequence.each_panel(call_, [&](Index first, Index count, Index low, Index high) {
      const Index before = std::exchange(spent, spent + Sequence::cost(low, high));
      if (before < from || before >= to) return;
      first_ = first, count_ = count;
      look_ahead(sequence, next);
      with_vectors<float>(count, [&](auto V) { backward ? panel_backward<V()>(low, high) : panel_forward<V()>(low, high); });
    });
    if (!backward) return;
    call_.k_grad.unpack(b_, h, start_, keys, head_dim, k_grad_.get(), call_.scale);
    call_.v_grad.unpack(b_, h, start_, keys, head_dim, v_grad_.get());
  }

 private:
  static constexpr int L = kLanes<float>, P = kPanel<float>;
  static constexpr Index kTile = 3072 / P;  // keys, whose weights stay in the first cache
  static constexpr double kLog2E = 1.4426950408889634;

  // A panel's part of an operand, both as [query][channel] and as [channel][query].
  struct Operand {
    const Buffer<float> lines, turned;
    explicit Operand(Index width) : lines(P * width), turned(P * width) { clear(lines.get(), P * width); }
  };

  template <int V>
  void panel_forward(Index low, Index high) {
    pack(call_.q, q_), turn<V>(q_);
    Vec<float> peaks[V], sums[V] = {};
    UNROLL for (int v = 0; v < V; ++v) peaks[v] = Vec<float>{} + std::numeric_limits<float>::lowest();
    float *const weights = weights_.get(), *const out = result_.turned.get();
    each_tile(low, high, [&](Index key, Index keys) LAMBDA {
      score<V>(key, keys);
      Vec<float> fades[V];  // of what the earlier tiles gave
      UNROLL for (int v = 0; v < V; ++v) fades[v] = peaks[v];
      each<V>(0, keys, [&](Index at, int v) LAMBDA { peaks[v] = larger(load(weights + at), peaks[v]); });
      UNROLL for (int v = 0; v < V; ++v) fades[v] = exp2_negative(fades[v] - peaks[v]), sums[v] *= fades[v];
      each<V>(0, keys, [&](Index at, int v) LAMBDA {
        const Vec<float> weight = exp2_negative(load(weights + at) - peaks[v]);
        store(weights + at, weight), sums[v] += weight;
      });
      if (key > low) each<V>(0, call_.head_dim, [&](Index at, int v) LAMBDA { store(out + at, load(out + at) * fades[v]); });
      over_keys<V>(weights, v_.get(), key, keys, key > low);
    });
    float kept[2][P];
    UNROLL for (int v = 0; v < V; ++v) {
      sums[v] = sums[v] == 0 ? sums[v] : 1 / sums[v];  // a query with no keys gets zeros
      store(kept[0] + v * L, peaks[v]), store(kept[1] + v * L, sums[v]);
    }
    each<V>(0, call_.head_dim, [&](Index at, int v) LAMBDA { store(out + at, load(out + at) * sums[v]); });
    write_result<V>(call_.out, 1);
    if (call_.softmax) std::copy_n(kept[0], count_, softmax(0)), std::copy_n(kept[1], count_, softmax(1));
  }

  // The weights stay undivided, and the output's gradient is divided in their place.
  template <int V>
  void panel_backward(Index low, Index high) {
    float peaks[P] = {}, means[P] = {};  // a mean is that of a query's weights' gradients, under its weights
    std::copy_n(softmax(0), count_, peaks);
    pack(call_.q, q_), pack(call_.out_grad, out_grad_), pack(call_.out, result_);
    for (Index i = 0, width = width_; i < count_; ++i) {
      float *const grad = out_grad_.lines.get() + i * width, *const out = result_.lines.get() + i * width;
      const float inverse = softmax(1)[i];
      Vec<float> dot = {};
      for (Index c = 0; c < width; c += L) store(grad + c, load(grad + c) * inverse), dot += load(grad + c) * load(out + c);
      means[i] = total(dot);
    }
    turn<V>(q_), turn<V>(out_grad_);
    float *const weights = weights_.get(), *const grads = scores_grad_.get();
    each_tile(low, high, [&](Index key, Index keys) LAMBDA {
      score<V>(key, keys);
      against_keys<V>(out_grad_, v_.get(), key, keys, grads);
      each<V>(0, keys, [&](Index at, int v) LAMBDA {
        const Vec<float> weight = exp2_negative(load(weights + at) - load(peaks + v * L));
        store(weights + at, weight), store(grads + at, weight * (load(grads + at) - load(means + v * L)));
      });
      over_queries(weights, out_grad_, key, keys, v_grad_.get());
      over_queries(grads, q_, key, keys, k_grad_.get());
      over_keys<V>(grads, k_.get(), key, keys, key > low);
    });
    write_result<V>(call_.q_grad, 1 / kLog2E);
  }

  // Queues what this panel writes and the next one reads, and the panel's share of the next head's keys and values.
  void look_ahead(const Sequence& sequence, const Sequence& next) {
    const bool backward = call_.backward(), last_head = h_ + 1 == call_.heads, last_panel = first_ + count_ == sequence.queries;
    const Sequence& then = last_head ? next : sequence;
    const Index h = last_head ? 0 : h_ + 1;
    auto inputs = [&](Index b, Index h, Index first, Index count) {
      fetcher_.add(call_.q, b, h, first, count), fetcher_.add(call_.out_grad, b, h, first, count);
      if (backward) fetcher_.add(call_.out, b, h, first, count);
    };
    fetcher_.drop();
    fetcher_.add(backward ? call_.q_grad : call_.out, b_, h_, start_ + first_, count_);
    if (last_panel) inputs(then.sample, h, then.start, std::min<Index>(P, then.queries));
    else inputs(b_, h_, start_ + first_ + count_, std::min<Index>(P, sequence.queries - first_ - count_));
    for (const View* view : {&call_.k, &call_.v}) fetcher_.add(*view, then.sample, h, then.start + first_, std::min(count_, then.keys - first_));
    for (const View* view : {&call_.k_grad, &call_.v_grad}) fetcher_.add(*view, b_, h_, start_ + first_, std::min(count_, sequence.keys - first_));
  }

  template <int V, class Left, class Right, class Emit>
  INLINE void multiply(Left left, Right right, Index steps, Index columns, Emit emit) const {
    Index first = 0;
    for (; first + kColumns <= columns; first += kColumns) fetcher_.fetch(), product_block<float, V, kColumns>(left, right, steps, first, emit);
    product<float, V>(left, right, steps, first, columns, emit);
  }

  float* softmax(int row) const { return call_.softmax + ((b_ * call_.heads + h_) * 2 + row) * call_.queries + start_ + first_; }

  // Calls visit(first key, keys) for about equal tiles.
  template <class Visit>
  static INLINE void each_tile(Index low, Index high, Visit visit) {
    const Index tiles = (high - low + kTile - 1) / kTile, size = round_up((high - low + tiles - 1) / tiles, kColumns);
    for (; low < high; low += size) visit(low, std::min(size, high - low));
  }

  // Visits each vector of the lines [first, last) of a [line][query] buffer.
  template <int V, class Visit>
  static INLINE void each(Index first, Index last, Visit visit) {
    for (; first < last; ++first) {
      UNROLL for (int v = 0; v < V; ++v) visit(first * P + v * L, v);
    }
  }

  void pack(const View& view, const Operand& x) const { view.pack(b_, h_, start_ + first_, count_, call_.head_dim, x.lines.get()); }

  // Lanes past the panel's queries get what earlier panels left, and nothing reads their results.
  template <int V>
  void turn(const Operand& x) const {
    auto line = [lines = x.lines.get(), width = width_](Index i) { return lines + i * width; };
    transpose<float>(V * L, width_, line, [turned = x.turned.get()](Index d) { return turned + d * P; });
  }

  template <int V>
  void write_result(const View& view, float scale) const {
    auto line = [lines = result_.lines.get(), width = width_](Index i) { return lines + i * width; };
    transpose<float>(call_.head_dim, V * L, [turned = result_.turned.get()](Index d) { return turned + d * P; }, line);
    view.unpack(b_, h_, start_ + first_, count_, call_.head_dim, result_.lines.get(), scale);
  }

  // Leaves a tile's scores in weights_.
  template <int V>
  void score(Index key, Index keys) const {
    float* const scores = weights_.get();
    against_keys<V>(q_, k_.get(), key, keys, scores);
    auto keep_lanes = [=](Index j, Index low, Index high) LAMBDA {
      const int from = std::clamp<Index>(low, 0, P), to = std::clamp<Index>(high, 0, P);
      each<V>(j, j + 1, [&](Index at, int v) LAMBDA {
        store(scores + at, lanes_between<float>(from - v * L, to - v * L) ? load(scores + at) : Vec<float>{} + kBlocked);
      });
    };
    const Index lowest = key - first_ - call_.ahead, highest = key - first_ + call_.behind;  // the lanes that see the first key
    for (Index j = std::max<Index>(1 - lowest, 0); j < keys; ++j) keep_lanes(j, lowest + j, P);
    for (Index j = 0; j < std::min(keys, count_ - 1 - highest); ++j) keep_lanes(j, 0, highest + j + 1);
    for (Index j = 0; call_.present && j < keys; ++j) {
      if (!call_.present[b_ * call_.keys + start_ + key + j]) keep_lanes(j, 0, 0);
    }
  }

  static INLINE auto lines_of(const float* panel) {
    return [panel](Index line, int v) LAMBDA { return panel + line * P + v * L; };
  }

  // pairs[key][query] = x[query] · packed[key]
  template <int V>
  NOINLINE void against_keys(const Operand& x, const float* packed, Index key, Index keys, float* pairs) const {
    auto emit = [=](Index j, int v, Vec<float> sum) LAMBDA { store(pairs + j * P + v * L, sum); };
    auto entries = [from = packed + key * width_, width = width_](Index d, Index j) LAMBDA { return from + j * width + d; };
    multiply<V>(lines_of(x.turned.get()), entries, call_.head_dim, keys, emit);
  }

  // result[query] = Σ_key pairs[key][query] · packed[key], which is added to the last one if `more`
  template <int V>
  NOINLINE void over_keys(const float* pairs, const float* packed, Index key, Index keys, bool more) const {
    float* const result = result_.turned.get();
    if (!more) clear(result, call_.head_dim * P);
    auto emit = [=](Index d, int v, Vec<float> sum) LAMBDA { add_to(result + d * P + v * L, sum); };
    auto entries = [from = packed + key * width_, width = width_](Index j, Index d) LAMBDA { return from + j * width + d; };
    multiply<V>(lines_of(pairs), entries, keys, call_.head_dim, emit);
  }

  // sums[key] += Σ_query pairs[key][query] · x[query]
  NOINLINE void over_queries(const float* pairs, const Operand& x, Index key, Index keys, float* sums) const {
    const Index width = width_;
    for (Index c = 0, taken; c < width; c += taken) {
      taken = next_panel<float>(width - c);
      auto lines = [from = x.lines.get() + c, width](Index i, int v) LAMBDA { return from + i * width + v * L; };
      auto entries = [pairs](Index i, Index j) LAMBDA { return pairs + j * P + i; };
      auto emit = [to = sums + key * width + c, width](Index j, int v, Vec<float> sum) LAMBDA { add_to(to + j * width + v * L, sum); };
      with_vectors<float>(taken, [&](auto V) LAMBDA { multiply<V()>(lines, entries, count_, keys, emit); });
    }
  }

  const AttentionCall& call_;
  const Index width_;  // head_dim, padded to whole vectors
  const Buffer<float> k_, v_, k_grad_, v_grad_, weights_, scores_grad_;
  const Operand q_, out_grad_, result_;
  mutable Fetcher fetcher_;
  Index b_ = 0, h_ = 0, start_ = 0, first_ = 0, count_ = 0;  // the sequence's first token, and the panel's queries in it
};

inline std::vector<Sequence> sequences_of(const AttentionCall& call) {
  std::vector<Sequence> found;
  for (Index b = 0; b < call.batch; ++b) {
    Index start = 0;
    for (Index i = 1; call.documents && i < call.keys; ++i) {
      const Index* id = call.documents + b * call.keys + i;
      if (id[0] != id[-1]) found.push_back({b, start, i - start, i - start}), start = i;
    }
    found.push_back({b, start, call.queries - start, call.keys - start});
  }
  return found;
}

// Threads take equal stretches of the work. Backward, a head's panels add to the same keys, so they stay together.
inline void run_attention(const AttentionCall& call) {
  const std::vector<Sequence> sequences = sequences_of(call);
  std::vector<Index> costs;  // of one head
  Index work = 0, most_keys = 0;
  for (const Sequence& sequence : sequences) {
    costs.push_back(0);
    sequence.each_panel(call, [&](Index, Index, Index low, Index high) { costs.back() += Sequence::cost(low, high); });
    work += costs.back() * call.heads, most_keys = std::max(most_keys, sequence.keys);
  }
  const Index parts = call.backward() ? std::min<Index>(call.threads, sequences.size() * call.heads) : call.threads;
  std::deque<AttentionWorker> workers;
  for (Index part = 0; part < parts; ++part) workers.emplace_back(call, most_keys);
  in_parallel(parts, [&](Index part) {
    Index from = work * part / parts, to = work * (part + 1) / parts;  // counted from the start of each head in turn
    for (std::size_t s = 0; s < sequences.size() && to > 0; ++s) {
      const Sequence& next = sequences[(s + 1) % sequences.size()];
      for (Index h = 0, cost = costs[s]; h < call.heads; ++h, from -= cost, to -= cost) {
        if (!call.backward() && from < cost && to > 0) workers[part].run(sequences[s], next, h, from, to);
        if (call.backward() && from <= cost / 2 && cost / 2 < to) workers[part].run(sequences[s], next, h, 0, cost);
      }
    }
  });
}
