// One side's operands for a block of samples, in the layouts that panels read and write.
#pragma once

#include "panel.h"
#include "system.h"
#include "transpose.h"

template <class T>
class Staging {
 public:
  const Side& side;
  const Index width, line_stride;
  Index stride = 0;  // between channels

  Staging(const Call& call, const Side& side, Index first_token, Index tokens, Index most_samples, Index parts)
      : side(side),
        width(call.width(side)),
        line_stride(round_up(width, kLanes<T>)),
        first_token_(first_token),
        tokens_(tokens),
        parts_(parts),
        size_(width * stride_for(most_samples) + 2 * kMargin),
        channels_(side.x ? size_ : 0),
        lines_(side.table_grad ? tokens * most_samples * line_stride : 0),
        sums_(side.sums ? parts * size_ : 0),
        places_(tokens * most_samples) {}

  const T* channels() const { return channels_.get() + kMargin; }  // [channel][lane]
  const T* lines() const { return lines_.get(); }                  // [lane][channel], for the table's gradient
  T* sums(Index part) const { return sums_.get() + part * size_ + kMargin; }  // like channels(); one per thread

  void begin(const Block& block) {
    lanes_ = tokens_ * block.samples;
    stride = stride_for(block.samples);
    Index* place = places_.get();
    for (Index token = first_token_; token < first_token_ + tokens_; ++token) {
      for (Index b = 0; b < block.samples; ++b) *place++ = ((block.first_sample + b) * side.tokens + token) * width;
    }
  }

  void stage(Index part) {
    if (side.sums) clear(sums(part) - kMargin, width * stride + 2 * kMargin);
    if (!side.x) return;
    const Index first = share(part), count = share(part + 1) - first, *places = places_.get() + first;
    auto line = [&](Index m) { return static_cast<const T*>(side.x) + places[m]; };
    transpose<T>(count, width, line, [&](Index c) { return channels_.get() + kMargin + c * stride + first; });
    if (!side.table_grad) return;
    for (Index m = 0; m < count; ++m) {
      T* to = lines_.get() + (first + m) * line_stride;
      std::fill(std::copy_n(line(m), width, to), to + line_stride, T{});
    }
  }

  // Adds the threads' sums in a fixed order, which makes results repeat bit for bit.
  void finish(Index part) {
    if (!side.sums) return;
    const Index first = share(part), count = share(part + 1) - first, *places = places_.get() + first;
    T* total = sums(0) + first;
    for (Index other = 1; other < parts_; ++other) {
      const T* more = sums(other) + first;
      for (Index c = 0; c < width; ++c) {
        for (Index m = 0; m < count; ++m) total[c * stride + m] += more[c * stride + m];
      }
    }
    auto line = [&](Index m) { return static_cast<T*>(side.sums) + places[m]; };
    transpose<T>(width, count, [&](Index c) { return total + c * stride; }, line);
  }

 private:
  static constexpr Index kMargin = 64 / sizeof(T);  // a piece's vector may stick out this far at either end

  // An odd number of cache lines, so that channels do not compete for the same cache sets.
  Index stride_for(Index samples) const { return (round_up(tokens_ * samples, kMargin) / kMargin | 1) * kMargin; }
  Index share(Index part) const { return std::min(round_up(lanes_ * part / parts_, kMargin), lanes_); }

  const Index first_token_, tokens_, parts_, size_;
  Index lanes_ = 0;
  Buffer<T> channels_, lines_, sums_;
  Buffer<Index> places_;  // each lane's offset in side.x
};
