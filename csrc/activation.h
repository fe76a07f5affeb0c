// An MLP's activation and its slope in one pass, so that the backward pass is one multiplication.
#pragma once

#include "rows.h"
#include "softmax.h"

enum Activation { kGelu, kTanhGelu, kSquaredRelu, kActivations };

struct ActivationCall {
  SHARED(
    Index count, activation, threads;
    void* x;  // its slopes replace it
    void* out;
  )

  bool valid() const { return count > 0 && threads > 0 && activation >= 0 && activation < kActivations; }
};

template <Activation kWhich>
INLINE void activate(Vec<float> x, Vec<float>& value, Vec<float>& slope) {
  const Vec<float> size = x < 0 ? -x : x;
  if constexpr (kWhich == kSquaredRelu) {
    slope = x + size, value = slope * slope * 0.25f;
  } else if constexpr (kWhich == kGelu) {  // the normal distribution's tail to 1e-7: Abramowitz and Stegun, 26.2.17
    const Vec<float> density = exp_negative(x * x * -0.5f) * 0.39894228f, t = 1 / (size * 0.2316419f + 1);
    Vec<float> tail = t * 1.330274429f - 1.821255978f;
    UNROLL for (float term : {1.781477937f, -0.356563782f, 0.319381530f}) tail = tail * t + term;
    tail *= t * density;
    const Vec<float> below = x < 0 ? tail : 1 - tail;
    value = x * below, slope = below + x * density;
  } else {
    constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
    const Vec<float> odds = exp_negative(-size * (x * x * kCubic + kLinear)), large = 1 / (odds + 1), small = odds * large;
    const Vec<float> share = x < 0 ? small : large;
    value = x * share, slope = share + small * large * x * (x * x * (3 * kCubic) + kLinear);
  }
}

template <class T, Activation kWhich>
void activate_all(T* x, T* out, Index count) {
  along(count, [=](auto lanes) LAMBDA {
    Vec<float> value, slope;
    activate<kWhich>(lanes.get(x), value, slope);
    lanes.put(out, value), lanes.put(x, slope);
  });
}

template <class T>
void run_activation(const ActivationCall& call) {
  constexpr decltype(&activate_all<T, kGelu>) kLoops[] = {
      activate_all<T, kGelu>, activate_all<T, kTanhGelu>, activate_all<T, kSquaredRelu>};
  in_shares(call.count, call.threads, [&](Index, Index first, Index last) {
    kLoops[call.activation](static_cast<T*>(call.x) + first, static_cast<T*>(call.out) + first, last - first);
  });
}
