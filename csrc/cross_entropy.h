// The cross-entropy of rows of logits, whose gradients replace them.
#pragma once

#include <cmath>

#include "rows.h"
#include "softmax.h"

struct CrossEntropyCall {
  SHARED(
    Index rows, classes, threads;
    void* logits;
    const Index* targets;  // a negative one is left out
    float* losses;
  )

  bool valid() const {
    return rows > 0 && classes > 0 && threads > 0 && *std::max_element(targets, targets + rows) < classes;
  }
};

// `odds` has room for a row.
template <class T>
float cross_entropy_of(T* row, Index classes, Index target, float* odds) {
  if (target < 0) return clear(row, classes), 0;
  Vec<float> peaks = Vec<float>{} + kBlocked, sums = {};
  along(classes, [&](auto lanes) LAMBDA {
    const Vec<float> logit = lanes.get(row, kBlocked);
    peaks = logit > peaks ? logit : peaks;
  });
  const float peak = reduce(peaks, [](auto a, auto b) LAMBDA { return a > b ? a : b; }), behind = peak - row[target];
  along(classes, [&](auto lanes) LAMBDA {
    const Vec<float> value = exp_negative(lanes.get(row, kBlocked) - peak);
    lanes.put(odds, value), sums += value;
  });
  const float sum = total(sums), inverse = 1 / sum;
  odds[target] -= sum;
  along(classes, [&](auto lanes) LAMBDA { lanes.put(row, lanes.get(odds) * inverse); });
  return behind + std::log(sum);
}

template <class T>
void run_cross_entropy(const CrossEntropyCall& call) {
  const Index stride = round_up(call.classes, 16);
  const Buffer<float> odds(call.threads * stride);
  in_shares(call.rows, call.threads, [&](Index part, Index first, Index last) {
    for (Index i = first; i < last; ++i) {
      T* row = static_cast<T*>(call.logits) + i * call.classes;
      call.losses[i] = cross_entropy_of(row, call.classes, call.targets[i], odds.get() + part * stride);
    }
  });
}
