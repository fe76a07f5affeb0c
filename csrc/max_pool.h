// The largest of each 2 × 2 pixels of (batch, height, width, channels). The backward pass finds it again, and keeps no index.
#pragma once

#include <algorithm>

#include "rows.h"

struct MaxPoolCall {
  SHARED(
    Index batch, height, width, channels, threads;
    const void* x;
    void* out;     // half as high and wide, rounded up. Written forward. Backward: its gradient, read.
    void* x_grad;  // null forward
  )

  bool valid() const { return std::min({batch, height, width, channels, threads}) > 0; }
};

template <class T>
void run_max_pool(const MaxPoolCall& call) {
  const Index down = (call.height + 1) / 2, across = (call.width + 1) / 2;
  in_shares(call.batch * down, call.threads, [=](Index, Index first, Index last) {
    const Index channels = call.channels, line = call.width * channels;
    const T* const x = static_cast<const T*>(call.x);
    T *const x_grad = static_cast<T*>(call.x_grad), *out = static_cast<T*>(call.out) + first * across * channels;
    for (Index row = first; row < last; ++row) {
      const Index top = row % down * 2, below = top + 1 < call.height ? line : 0;  // an odd edge counts twice
      for (Index column = 0; column < call.width; column += 2, out += channels) {
        const Index at = (row / down * call.height + top) * line + column * channels, right = column + 1 < call.width ? channels : 0;
        const Index places[] = {at, at + right, at + below, at + below + right};
        along(channels, [&](auto lanes) LAMBDA {
          Vec<float> best = lanes.get(x + at), which = {};
          UNROLL for (int i = 1; i < 4; ++i) {
            const Vec<float> value = lanes.get(x + places[i]);
            const auto wins = ~(value <= best) & (best == best);  // the first of equals, or the first NaN
            best = wins ? value : best, which = wins ? Vec<float>{} + float(i) : which;
          }
          if (!x_grad) return lanes.put(out, best);
          const Vec<float> grad = lanes.get(out);
          UNROLL for (int i = 3; i >= 0; --i) lanes.put(x_grad + places[i], which == float(i) ? grad : Vec<float>{});
        });
      }
    }
  });
}
