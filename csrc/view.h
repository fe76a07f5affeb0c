// (batch, heads, tokens, last axis), with the last axis contiguous.
#pragma once

#include "simd.h"

struct View {
  SHARED(
    void* data;
    Index strides[3];
  )

  template <class T = float>
  T* line(Index b, Index h, Index token) const {
    return static_cast<T*>(data) + b * strides[0] + h * strides[1] + token * strides[2];
  }

  // Copies `count` lines of `width` to a buffer whose lines are padded with zeros to whole vectors.
  void pack(Index b, Index h, Index first, Index count, Index width, float* to, float scale = 1) const {
    const Index padded = round_up(width, kLanes<float>);
    for (Index i = 0; i < count; ++i, to += padded) {
      store(to + padded - kLanes<float>, Vec<float>{});
      copy_scaled(line(b, h, first + i), to, width, scale);
    }
  }

  void unpack(Index b, Index h, Index first, Index count, Index width, const float* from, float scale = 1) const {
    const Index padded = round_up(width, kLanes<float>);
    for (Index i = 0; i < count; ++i) copy_scaled(from + i * padded, line(b, h, first + i), width, scale);
  }

 private:
  static INLINE void copy_scaled(const float* from, float* to, Index width, float scale) {
    Index c = 0;
    for (; c + kLanes<float> <= width; c += kLanes<float>) store(to + c, load(from + c) * scale);
    for (; c < width; ++c) to[c] = from[c] * scale;
  }
};
