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
    const float* weights;  // of each class, or null
  )

  bool valid() const {
    return rows > 0 && classes > 0 && threads > 0 && *std::max_element(targets, targets + rows) < classes;
  }
};

// `odds` has room for a row.
template <class T>
float cross_entropy_of(T* row, Index classes, Index target, float weight, float* odds) {
  if (target < 0) return clear(row, classes), 0;
  Vec<float> peaks = Vec<float>{} + kBlocked, sums = {};
  along(classes, [&](auto lanes) LAMBDA {
    peaks = larger(lanes.get(row, kBlocked), peaks);
  });
  const float peak = reduce(peaks, [](auto a, auto b) LAMBDA { return a > b ? a : b; }), behind = peak - row[target];
  along(classes, [&](auto lanes) LAMBDA {
    const Vec<float> value = exp_negative(lanes.get(row, kBlocked) - peak);
    lanes.put(odds, value), sums += value;
  });
  const float sum = total(sums), inverse = weight / sum;
  odds[target] -= sum;
  along(classes, [&](auto lanes) LAMBDA { lanes.put(row, lanes.get(odds) * inverse); });
  return weight * (behind + std::log(sum));
}

// The same for a vector of rows, each in a lane, as suits the few classes of a pixel. `odds` has room for them.
template <class T>
void cross_entropies_of(T* rows, Index classes, const Index* targets, Vec<float> weights, float* odds, float* losses) {
  constexpr int L = kLanes<float>;
  Vec<float> peaks = Vec<float>{} + kBlocked, sums = {};
  for (Index c = 0; c < classes; ++c) {
    Vec<float> logits;
    UNROLL for (int i = 0; i < L; ++i) logits[i] = rows[i * classes + c];
    store(odds + c * L, logits), peaks = larger(logits, peaks);
  }
  for (Index c = 0; c < classes; ++c) {
    const Vec<float> value = exp_negative(load(odds + c * L) - peaks);
    store(odds + c * L, value), sums += value;
  }
  const Vec<float> scales = weights / sums;
  for (int i = 0; i < L; ++i, rows += classes) {
    if (targets[i] < 0) {
      clear(rows, classes), losses[i] = 0;
      continue;
    }
    losses[i] = weights[i] * (peaks[i] - rows[targets[i]] + std::log(sums[i]));
    odds[targets[i] * L + i] -= sums[i];
    for (Index c = 0; c < classes; ++c) rows[c] = odds[c * L + i] * scales[i];
  }
}

template <class T>
void run_cross_entropy(const CrossEntropyCall& call) {
  constexpr int L = kLanes<float>;
  const bool few = call.classes < 4 * L;
  const Index stride = round_up(call.classes * (few ? L : 1), 16) + 16;
  const Buffer<float> room(call.threads * stride);
  in_shares(call.rows, call.threads, [&](Index part, Index row, Index last) {
    auto weight = [&](Index i) { return call.weights && call.targets[i] >= 0 ? call.weights[call.targets[i]] : 1; };
    auto logits = [&] { return static_cast<T*>(call.logits) + row * call.classes; };
    float* const odds = room.get() + part * stride;
    for (Vec<float> weights{}; few && row + L <= last; row += L) {
      UNROLL for (int i = 0; i < L; ++i) weights[i] = weight(row + i);
      cross_entropies_of(logits(), call.classes, call.targets + row, weights, odds, call.losses + row);
    }
    for (; row < last; ++row) call.losses[row] = cross_entropy_of(logits(), call.classes, call.targets[row], weight(row), odds);
  });
}
