// α's dense branch, summed in float32: weights = softmax(scale · (bias + q · kᵀ)) and out = weights · v, and their gradients.
// One head of one sample at a time, a few queries at a time, so that scores cross memory once in each direction.
#pragma once

#include <deque>

#include "product.h"
#include "softmax.h"
#include "threads.h"
#include "transpose.h"
#include "view.h"

struct DenseCall {
  SHARED(
    Index batch, heads, queries, keys, head_dim, threads;
    double scale;
    View q, k, v;
    View weights;       // float32. Forward, they replace the bias.
    View out;           // written forward. Backward: its gradient, read.
    View allowed;       // forward: bytes, or null for all pairs
    View weights_grad;  // backward. The bias's gradient replaces it.
    View q_grad, k_grad, v_grad;
  )
};

class DenseWorker {
 public:
  explicit DenseWorker(const DenseCall& call)
      : call_(call),
        keys_(round_up(call.keys, L)),
        width_(round_up(call.head_dim, L)),
        turned_(call.head_dim * keys_),
        packed_(call.keys * width_),
        scores_(kQueryBlock * keys_),
        lines_(kQueryBlock * width_),
        k_grad_(call.k_grad.data ? call.keys * width_ : 0),
        v_grad_(call.k_grad.data ? call.keys * width_ : 0) {
    clear(turned_.get(), call.head_dim * keys_);
  }

  void forward(Index b, Index h) {
    begin(b, h, call_.k, call_.v);
    for (Index first = 0; first < call_.queries; first += kQueryBlock) {
      const Index count = std::min(kQueryBlock, call_.queries - first);
      const Index keys = call_.allowed.data ? keys_in_use<unsigned char>(call_.allowed, first, count) : call_.keys;
      against_keys(call_.q, first, count, keys);
      for (Index i = 0; i < count; ++i) softmax(first + i, scores_.get() + i * keys_, keys);
      over_keys(first, count, keys, call_.out);
    }
  }

  void backward(Index b, Index h) {
    begin(b, h, call_.v, call_.k);
    clear(k_grad_.get(), call_.keys * width_), clear(v_grad_.get(), call_.keys * width_);
    for (Index first = 0; first < call_.queries; first += kQueryBlock) {
      const Index count = std::min(kQueryBlock, call_.queries - first);
      const Index keys = keys_in_use<float>(call_.weights, first, count);
      against_keys(call_.out, first, count, keys);
      const float* weights = line(call_.weights, first);
      multiply<true>(lines_.get(), width_, width_, weights, call_.weights.strides[2], 1, count, keys, v_grad_.get());
      for (Index i = 0; i < count; ++i) softmax_backward(first + i, scores_.get() + i * keys_, keys);
      over_keys(first, count, keys, call_.q_grad);
      pack(call_.q, first, count, lines_.get());
      multiply<true>(lines_.get(), width_, width_, scores_.get(), keys_, 1, count, keys, k_grad_.get());
    }
    unpack(k_grad_.get(), 0, call_.keys, call_.k_grad);
    unpack(v_grad_.get(), 0, call_.keys, call_.v_grad);
  }

 private:
  static constexpr int L = kLanes<float>;
  static constexpr Index kQueryBlock = 32;

  float* line(const View& view, Index token) const { return view.line(b_, h_, token); }

  void begin(Index b, Index h, const View& to_turn, const View& to_pack) {
    b_ = b, h_ = h;
    auto turned = [&](Index d) { return turned_.get() + d * keys_; };
    pack(to_turn, 0, call_.keys, packed_.get());
    transpose<float>(call_.keys, call_.head_dim, [&](Index j) { return packed_.get() + j * width_; }, turned);
    pack(to_pack, 0, call_.keys, packed_.get());
  }

  void pack(const View& view, Index first, Index count, float* to) const { view.pack(b_, h_, first, count, call_.head_dim, to); }

  void unpack(const float* from, Index first, Index count, const View& view) const {
    view.unpack(b_, h_, first, count, call_.head_dim, from);
  }

  // One past the last key that any of these queries uses. A causal layer skips the rest.
  template <class T>
  Index keys_in_use(const View& view, Index first, Index count) const {
    Index used = 0;
    for (Index i = first + count - 1; i >= first; --i) {
      const T* row = view.line<T>(b_, h_, i);
      Index end = call_.keys;
      constexpr Index kStep = 8;
      static constexpr T kZeros[kStep] = {};
      while (end - kStep >= used && !std::memcmp(row + end - kStep, kZeros, sizeof kZeros)) end -= kStep;
      while (end > used && row[end - 1] == 0) --end;
      used = end;
    }
    return used;
  }

  // scores = view's lines · turnedᵀ. The lines stay in lines_.
  void against_keys(const View& view, Index first, Index count, Index keys) const {
    pack(view, first, count, lines_.get());
    multiply<false>(turned_.get(), keys_, keys, lines_.get(), 1, width_, call_.head_dim, count, scores_.get());
  }

  // view's lines = scores · packed
  void over_keys(Index first, Index count, Index keys, const View& view) const {
    multiply<false>(packed_.get(), width_, width_, scores_.get(), 1, keys_, keys, count, lines_.get());
    unpack(lines_.get(), first, count, view);
  }

  void write_row(const float* row, Index keys, float* to) const {
    std::fill(std::copy_n(row, keys, to), to + call_.keys, 0.f);
  }

  void softmax(Index query, float* row, Index keys) const {
    const float *bias = line(call_.weights, query), scale = call_.scale;
    for (Index j = 0; j < keys; ++j) row[j] = (row[j] + bias[j]) * scale;
    if (call_.allowed.data) {
      const auto* allowed = call_.allowed.line<unsigned char>(b_, h_, query);
      for (Index j = 0; j < keys; ++j) row[j] = allowed[j] ? row[j] : kBlocked;
    }
    softmax_in_place(row, keys);
    write_row(row, keys, line(call_.weights, query));
  }

  void softmax_backward(Index query, float* row, Index keys) const {
    const float *weights = line(call_.weights, query), *more = line(call_.weights_grad, query), scale = call_.scale;
    for (Index j = 0; j < keys; ++j) row[j] = (row[j] + more[j]) * weights[j] * scale;
    std::fill(row + keys, row + round_up(keys, L), 0.f);
    Vec<float> sums = {};
    for (Index j = 0; j < keys; j += L) sums += load(row + j);
    const float sum = total(sums);
    for (Index j = 0; j < keys; ++j) row[j] -= sum * weights[j];
    write_row(row, keys, line(call_.weights_grad, query));
  }

  const DenseCall& call_;
  const Index keys_, width_;  // both padded to whole vectors
  const Buffer<float> turned_, packed_;  // one of k and v as [channel][key], and the other as [key][channel]
  const Buffer<float> scores_, lines_, k_grad_, v_grad_;
  Index b_ = 0, h_ = 0;
};

inline void run_dense(const DenseCall& call) {
  const bool backward = call.weights_grad.data;
  const Index items = call.batch * call.heads, parts = std::min(call.threads, items);
  std::deque<DenseWorker> workers;
  for (Index part = 0; part < parts; ++part) workers.emplace_back(call);
  in_parallel(parts, [&](Index part) {
    for (Index item = items * part / parts; item < items * (part + 1) / parts; ++item) {
      const Index b = item / call.heads, h = item % call.heads;
      backward ? workers[part].backward(b, h) : workers[part].forward(b, h);
    }
  });
}
