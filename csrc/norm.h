// LayerNorm from float32 to float32 or bfloat16. The backward pass takes each row's statistics again.
#pragma once

#include <cmath>

#include "rows.h"
#include "softmax.h"

struct NormCall {
  SHARED(
    Index rows, width, threads;
    double eps;
    const float *x, *weight, *bias;  // the last two may be null
    void* out;                       // written forward. Backward: its gradient, read.
    float* x_grad;
    float* sums;  // (threads, 2, width), or null: each thread adds its part of the weight's and the bias's gradients
  )

  bool valid() const { return rows > 0 && width > 0 && threads > 0; }
};

struct Standardised {
  const float* x;
  float mean, scale;

  INLINE Standardised(const float* row, Index width, float eps) : x(row) {
    Vec<float> sums = {}, squares = {};
    along(width, [&](auto lanes) LAMBDA { sums += lanes.get(x); });
    mean = total(sums) / width;
    along(width, [&](auto lanes) LAMBDA {
      const Vec<float> centred = lanes.get(x, mean) - mean;
      squares += centred * centred;
    });
    scale = 1 / std::sqrt(total(squares) / width + eps);
  }

  template <class Some>
  INLINE Vec<float> operator[](Some lanes) const { return (lanes.get(x) - mean) * scale; }
};

template <class T>
void norm_forward(const NormCall call, Index first, Index last) {
  for (Index at = first * call.width; at < last * call.width; at += call.width) {
    const Standardised row(call.x + at, call.width, call.eps);
    along(call.width, [&](auto lanes) LAMBDA {
      const Vec<float> scaled = call.weight ? row[lanes] * lanes.get(call.weight) : row[lanes];
      lanes.put(static_cast<T*>(call.out) + at, call.bias ? scaled + lanes.get(call.bias) : scaled);
    });
  }
}

template <class T>
void norm_backward(const NormCall call, Index part, Index first, Index last) {
  const Index width = call.width;
  float* const sums = call.sums ? call.sums + 2 * part * width : nullptr;
  for (Index at = first * width; at < last * width; at += width) {
    const Standardised row(call.x + at, width, call.eps);
    float* const grad = call.x_grad + at;
    Vec<float> plain = {}, weighted = {};
    along(width, [&](auto lanes) LAMBDA {
      const Vec<float> above = lanes.get(static_cast<const T*>(call.out) + at), value = row[lanes];
      const Vec<float> below = call.weight ? above * lanes.get(call.weight) : above;
      plain += below, weighted += below * value;
      if (sums) lanes.put(sums, lanes.get(sums) + above * value), lanes.put(sums + width, lanes.get(sums + width) + above);
      lanes.put(grad, below);
    });
    const float shift = total(plain) / width, slope = total(weighted) / width;
    along(width, [&](auto lanes) LAMBDA { lanes.put(grad, (lanes.get(grad) - shift - row[lanes] * slope) * row.scale); });
  }
}

template <class T>
void run_norm(const NormCall& call) {
  in_shares(call.rows, call.threads, [&](Index part, Index first, Index last) {
    call.x_grad ? norm_backward<T>(call, part, first, last) : norm_forward<T>(call, first, last);
  });
}
