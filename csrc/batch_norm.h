// What follows a convolution in training: BatchNorm, GELU and a residual, in two passes over (rows, channels) each way.
#pragma once

#include <cmath>

#include "activation.h"

struct BatchNormCall {
  SHARED(
    Index rows, channels, threads;
    double eps;
    const void *x, *residual;  // the residual may be null
    const float *weight, *bias;
    float* moments;  // (2, channels): the mean and the variance. Written forward, and read backward.
    void* out;       // written forward. Backward: its gradient, read.
    void* x_grad;    // null forward
    float* sums;     // (2, channels), written backward: the gradients of the bias and of the weight
  )

  bool valid() const { return rows > 0 && channels > 0 && threads > 0; }
};

// Each channel's two sums of terms(at, lanes, first, second) over the rows. Blocks of rows are added in double.
template <class Terms>
std::vector<double> channel_sums(const BatchNormCall& call, Terms terms) {
  constexpr Index kBlock = 32;
  const Index channels = call.channels, apart = round_up(2 * channels, 16) + 16;
  std::vector<double> sums(call.threads * apart);
  in_shares(call.rows, call.threads, [&](Index part, Index first, Index last) {
    double* const own = sums.data() + part * apart;
    for (Index start = first; start < last; start += kBlock) {
      along(channels, [&, terms](auto lanes) LAMBDA {
        Vec<float> one = {}, two = {};
        for (Index row = start; row < std::min(last, start + kBlock); ++row) terms(row * channels, lanes, one, two);
        for (int i = 0; i < lanes.count; ++i) own[lanes.first + i] += one[i], own[channels + lanes.first + i] += two[i];
      });
    }
  });
  for (Index part = 1; part < call.threads; ++part) {
    for (Index c = 0; c < 2 * channels; ++c) sums[c] += sums[part * apart + c];
  }
  return sums;
}

template <class Visit>
void each_entry(const BatchNormCall& call, Visit visit) {
  in_shares(call.rows, call.threads, [&](Index, Index first, Index last) {
    const Visit own = visit;
    for (Index channels = call.channels, at = first * channels; at < last * channels; at += channels) {
      along(channels, [&](auto lanes) LAMBDA { own(at, lanes); });
    }
  });
}

template <class T>
void run_batch_norm(const BatchNormCall& call) {
  const Index channels = call.channels;
  const T *const x = static_cast<const T*>(call.x), *const residual = static_cast<const T*>(call.residual);
  T *const out = static_cast<T*>(call.out), *const x_grad = static_cast<T*>(call.x_grad);
  float *const mean = call.moments, *const variance = mean + channels;
  if (!x_grad) {  // around the first row, so that a large mean does not cancel the variance
    const auto sums = channel_sums(call, [=](Index at, auto lanes, Vec<float>& plain, Vec<float>& squares) LAMBDA {
      const Vec<float> value = lanes.get(x + at) - lanes.get(x);
      plain += value, squares += value * value;
    });
    for (Index c = 0; c < channels; ++c) {
      const double shift = sums[c] / call.rows, spread = sums[channels + c] / call.rows - shift * shift;
      mean[c] = float(x[c]) + shift, variance[c] = spread < 0 ? 0 : spread;
    }
  }
  const Buffer<float> terms(3 * channels);
  float *const scale = terms.get(), *const level = scale + channels, *const tilt = level + channels;
  const float* const bias = call.bias;
  for (Index c = 0; c < channels; ++c) scale[c] = call.weight[c] / std::sqrt(variance[c] + call.eps);
  if (!x_grad) {
    return each_entry(call, [=](Index at, auto lanes) LAMBDA {
      Vec<float> value, slope;
      activate<kGelu>((lanes.get(x + at) - lanes.get(mean)) * lanes.get(scale) + lanes.get(bias), value, slope);
      lanes.put(out + at, residual ? value + lanes.get(residual + at) : value);
    });
  }
  const auto sums = channel_sums(call, [=](Index at, auto lanes, Vec<float>& plain, Vec<float>& weighted) LAMBDA {
    Vec<float> centred = lanes.get(x + at) - lanes.get(mean), value, slope;
    activate<kGelu>(centred * lanes.get(scale) + lanes.get(bias), value, slope);
    const Vec<float> below = lanes.get(out + at) * slope;
    plain += below, weighted += below * centred;
    lanes.put(x_grad + at, below);
  });
  for (Index c = 0; c < channels; ++c) {
    const double spread = variance[c] + call.eps;
    call.sums[c] = sums[c], call.sums[channels + c] = sums[channels + c] / std::sqrt(spread);
    level[c] = sums[c] / call.rows, tilt[c] = sums[channels + c] / call.rows / spread;
  }
  each_entry(call, [=](Index at, auto lanes) LAMBDA {
    const Vec<float> centred = lanes.get(x + at) - lanes.get(mean);
    lanes.put(x_grad + at, (lanes.get(x_grad + at) - lanes.get(level) - centred * lanes.get(tilt)) * lanes.get(scale));
  });
}
