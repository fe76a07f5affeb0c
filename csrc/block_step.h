// One token through a whole lean block in float32, with `near` or the depthwise layer as its mixer.
#pragma once

#include <cmath>

#include "rows.h"
#include "step.h"

// The newest token's entries go to the last place of `inputs`, `features`, `k` and `v`. Python fills it in by position.
struct BlockStepCall {
  SHARED(
    Index batch, dim, hidden, taps, held, threads;  // `held` tokens come before the newest in `inputs` and `features`
    double eps;
    const float *x, *first;  // (batch, dim)
    float *y, *inputs;       // the mixer's inputs are (batch, held + 1, dim)
    const float *share, *up, *down, *near_weight, *out;
    const float *bias, *proj, *conv_weight;  // from here on, `near` has nothing
    float* features;                         // the results of `proj`
    Index heads, group, head_dim, keys, position;
    double rope_base;  // 0 for no RoPE
    View k, v;
  )

  bool valid() const {
    return std::min({batch, dim, hidden, threads}) > 0 && 0 <= held && held < taps && (!proj || std::min({heads, group, head_dim, keys}) > 0);
  }
};

class BlockStep {
 public:
  explicit BlockStep(const BlockStepCall& call) : c_(call), normed_(c_.batch * c_.dim) {}

  void run() {
    const Index dim = c_.dim;
    for (Index i = 0; i < c_.batch * dim; ++i) c_.y[i] = c_.x[i] + c_.first[i] * c_.share[i % dim];
    normalise();
    std::vector<float> near(c_.batch * dim), hidden(c_.batch * c_.hidden);
    for (Index b = 0; b < c_.batch; ++b) {
      std::copy_n(&normed_[b * dim], dim, newest(c_.inputs, b, dim));
      add_window(&near[b * dim], newest(c_.inputs, b, dim), c_.near_weight, dim);
    }
    if (c_.proj) depthwise(near);
    else project(normed_, c_.out, dim, [&](Index b, Index n, float gate) { c_.y[b * dim + n] += gate * near[b * dim + n]; });
    normalise();
    project(normed_, c_.up, c_.hidden, [&](Index b, Index n, float up) { hidden[b * c_.hidden + n] = up < 0 ? 0 : up * up; });
    project(hidden, c_.down, dim, [&](Index b, Index n, float down) { c_.y[b * dim + n] += down; });
  }

 private:
  float* newest(float* window, Index b, Index width) const { return window + (b * (c_.held + 1) + c_.held) * width; }

  void add_window(float* __restrict sums, const float* last, const float* weight, Index width) const {
    for (Index back = 0; back <= c_.held; ++back) {
      for (Index n = 0; n < width; ++n) sums[n] += last[n - back * width] * weight[n + back * width];
    }
  }

  void normalise() {
    for (Index b = 0; b < c_.batch; ++b) {
      const float* y = c_.y + b * c_.dim;
      float* normed = &normed_[b * c_.dim];
      const float mean = std::accumulate(y, y + c_.dim, 0.0) / c_.dim;
      for (Index n = 0; n < c_.dim; ++n) normed[n] = y[n] - mean;
      const float scale = 1 / std::sqrt(dot(normed, normed, c_.dim) / c_.dim + c_.eps);
      for (Index n = 0; n < c_.dim; ++n) normed[n] *= scale;
    }
  }

  Index parts_for(Index work) const { return std::clamp<Index>(work / 16384, 1, c_.threads); }

  template <class Emit>
  void project(const std::vector<float>& x, const float* weight, Index rows, Emit emit) const {
    in_shares(rows, parts_for(x.size() * rows), [&](Index, Index first, Index last) {
      linear(x.data(), c_.batch, x.size() / c_.batch, weight, first, last, emit);
    });
  }

  void depthwise(const std::vector<float>& near) const {
    const Index dim = c_.dim, inner = c_.heads * c_.head_dim, kv_inner = inner / c_.group, width = inner + 2 * kv_inner + dim;
    std::vector<float> mixed(c_.batch * width), far(c_.batch * inner);  // `mixed` has q, k, v and the gate
    project(normed_, c_.proj, width, [&](Index b, Index n, float value) { mixed[b * width + n] = newest(c_.features, b, width)[n] = value; });
    for (Index b = 0; b < c_.batch; ++b) {
      float* q = &mixed[b * width];
      add_window(q, newest(c_.features, b, width), c_.conv_weight, width);
      if (c_.rope_base) rotate(q, inner + kv_inner);
      for (Index h = 0; h < c_.heads / c_.group; ++h) {
        std::copy_n(q + inner + h * c_.head_dim, c_.head_dim, c_.k.line(b, h, c_.keys - 1));
        std::copy_n(q + inner + kv_inner + h * c_.head_dim, c_.head_dim, c_.v.line(b, h, c_.keys - 1));
      }
    }
    attend(mixed.data(), width, far.data());
    project(far, c_.out, dim, [&](Index b, Index n, float out) {
      c_.y[b * dim + n] += out + c_.bias[n] + mixed[(b + 1) * width - dim + n] * near[b * dim + n];
    });
  }

  void rotate(float* heads, Index width) const {
    const Index half = c_.head_dim / 2;
    for (Index t = 0; t < half; ++t) {
      const double angle = c_.position * std::pow(c_.rope_base, -double(t) / half);
      const float cos = std::cos(angle), sin = std::sin(angle);
      for (Index n = t; n < width; n += c_.head_dim) {
        const float a = heads[n], b = heads[n + half];
        heads[n] = a * cos - b * sin, heads[n + half] = b * cos + a * sin;
      }
    }
  }

  void attend(const float* queries, Index stride, float* far) const {
    const Index count = c_.batch * c_.heads, size = c_.head_dim, padded = round_up(c_.keys, kLanes<float>);
    const float scale = 1 / std::sqrt(float(size));
    std::vector<float> scores(count * padded);
    in_shares(count, parts_for(count * c_.keys * size), [&](Index, Index first, Index last) {
      for (Index i = first; i < last; ++i) {
        const Index b = i / c_.heads, h = i % c_.heads;
        float* weights = &scores[i * padded];
        for (Index j = 0; j < c_.keys; ++j) weights[j] = scale * dot(queries + b * stride + h * size, c_.k.line(b, h / c_.group, j), size);
        softmax_in_place(weights, c_.keys);
        for (Index j = 0; j < c_.keys; ++j) add_scaled(far + i * size, weights[j], c_.v.line(b, h / c_.group, j), size);
      }
    });
  }

  const BlockStepCall& c_;
  std::vector<float> normed_;
};
