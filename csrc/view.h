// (batch, heads, tokens, last axis), with the last axis contiguous.
#pragma once

#include <algorithm>

#include "simd.h"

// to = scale · from. The last vector overlaps the one before.
template <class From, class To>
INLINE void copy_scaled(const From* from, To* to, Index width, float scale = 1) {
  constexpr int L = kLanes<float>;
  if (width < L) {
    for (Index c = 0; c < width; ++c) to[c] = from[c] * scale;
    return;
  }
  for (Index c = 0; c < width - L; c += L) store(to + c, load(from + c) * scale);
  store(to + width - L, load(from + width - L) * scale);
}

struct View {
  SHARED(
    void* data;
    Index strides[3];
    Index bfloat16;  // whether it holds those, which are widened as they are read and rounded as they are written
  )

  template <class T = float>
  T* line(Index b, Index h, Index token) const {
    return static_cast<T*>(data) + b * strides[0] + h * strides[1] + token * strides[2];
  }

  // Calls visit(first line), as float or BFloat16.
  template <class Visit>
  INLINE void with_line(Index b, Index h, Index token, Visit visit) const {
    bfloat16 ? visit(line<BFloat16>(b, h, token)) : visit(line<float>(b, h, token));
  }

  // Copies `count` lines of `width` to a buffer whose lines are padded with zeros to whole vectors.
  NOINLINE void pack(Index b, Index h, Index first, Index count, Index width, float* to, float scale = 1) const {
    with_line(b, h, first, [=, padded = round_up(width, kLanes<float>), stride = strides[2]](const auto* from) LAMBDA {
      for (Index i = 0; i < count; ++i) {
        if (width < padded) store(to + (i + 1) * padded - kLanes<float>, Vec<float>{});
        copy_scaled(from + i * stride, to + i * padded, width, scale);
      }
    });
  }

  NOINLINE void unpack(Index b, Index h, Index first, Index count, Index width, const float* from, float scale = 1) const {
    with_line(b, h, first, [=, padded = round_up(width, kLanes<float>), stride = strides[2]](auto* to) LAMBDA {
      for (Index i = 0; i < count; ++i) copy_scaled(from + i * padded, to + i * stride, width, scale);
    });
  }
};

// A head's lines lie too far apart for the processor to fetch them ahead by itself, and in a burst it would wait for them.
// This fetches a few at a time, between a kernel's products.
class Fetcher {
 public:
  explicit Fetcher(Index width) : width_(width) {}

  void drop() { next_ = count_ = 0; }

  void add(const View& view, Index b, Index h, Index first, Index count) {
    if (!view.data || count < 1) return;
    view.with_line(b, h, first, [&](const auto* start) LAMBDA {
      constexpr Index size = sizeof *start;
      queue_[count_++] = {reinterpret_cast<const char*>(start), view.strides[2] * size, width_ * size, count};
    });
  }

  INLINE void fetch() {
    if (next_ == count_) return;
    Lines& lines = queue_[next_];
    UNROLL for (int i = 0; i < kLines; ++i, lines.start += lines.stride) {
      for (Index c = 0; c < lines.bytes + 63; c += 64) __builtin_prefetch(lines.start + std::min(c, lines.bytes - 1), 0, 2);
    }
    next_ += (lines.count -= kLines) <= 0;
  }

 private:
  static constexpr int kLines = 3;

  struct Lines {
    const char* start;
    Index stride, bytes, count;
  };

  const Index width_;
  Lines queue_[8];
  int next_ = 0, count_ = 0;
};
