// One side's operands for a block of samples, in the layouts that panels read and write.
//
// If the samples fill whole vectors, inputs and sums are staged as strips, which panels use where they lie. If not,
// runs start anywhere within a vector. They are then staged as [channel][lane], and panels gather and scatter.
#pragma once

#include "panel.h"
#include "system.h"
#include "transpose.h"

template <class T>
class Staging {
 public:
  const Side& side;
  const Index width, padded_width, chunk;  // a chunk is the input channels that one product of the table's gradient takes
  bool in_strips = false;
  Index stride = 0;  // between channels

  Staging(const Call& call, const Side& side, Index first_token, Index tokens, Index most_samples, Index parts)
      : side(side),
        width(call.width(side)),
        padded_width(round_up(width, kLanes<T>)),
        chunk(std::min<Index>(padded_width, kPanel<T>)),
        first_token_(first_token),
        tokens_(tokens),
        parts_(parts),
        size_(width * stride_for(most_samples) + 2 * kMargin),
        inputs_(side.x ? size_ : 0),
        lines_(side.table_grad ? tokens * most_samples * round_up(width, chunk) : 0),
        sums_(side.sums ? parts * size_ : 0),
        places_(tokens * most_samples) {}

  T* inputs() const { return inputs_.get() + kMargin; }
  T* sums(Index part) const { return sums_.get() + part * size_ + kMargin; }  // like inputs(); one per thread
  // For the table's gradient: the chunk that starts at this channel, as [lane][chunk].
  T* lines(Index channel) const { return lines_.get() + channel * lanes_; }

  void begin(const Block& block) {
    lanes_ = tokens_ * block.samples;
    in_strips = block.samples % kLanes<T> == 0;
    stride = in_strips ? kLanes<T> : stride_for(block.samples);
    Index* place = places_.get();
    for (Index token = first_token_; token < first_token_ + tokens_; ++token) {
      for (Index b = 0; b < block.samples; ++b) *place++ = ((block.first_sample + b) * side.tokens + token) * width;
    }
  }

  void stage(Index part) {
    if (side.sums) clear(sums(part) - kMargin, width * (in_strips ? lanes_ : stride) + 2 * kMargin);
    if (!side.x) return;
    each_stretch(part, [&](Index first, Index count, Index offset) {
      auto line = [&](Index m) { return static_cast<const T*>(side.x) + places_.get()[first + m]; };
      transpose<T>(count, width, line, [&](Index c) { return inputs() + offset + c * stride; });
      for (Index m = 0; side.table_grad && m < count; ++m) spread(line(m), first + m);
    });
  }

  // Adds the threads' sums in a fixed order, which makes results repeat bit for bit.
  void finish(Index part) {
    if (!side.sums) return;
    each_stretch(part, [&](Index first, Index count, Index offset) {
      T* total = sums(0) + offset;
      for (Index other = 1; other < parts_; ++other) {
        const T* more = sums(other) + offset;
        for (Index c = 0; c < width; ++c) {
          for (Index m = 0; m < count; m += kLanes<T>) add_to(total + c * stride + m, load(more + c * stride + m));
        }
      }
      auto line = [&](Index m) { return static_cast<T*>(side.sums) + places_.get()[first + m]; };
      transpose<T>(width, count, [&](Index c) { return total + c * stride; }, line);
    });
  }

 private:
  static constexpr Index kMargin = 64 / sizeof(T);  // a piece's vector may stick out this far at either end

  // An odd number of cache lines, so that channels do not compete for the same cache sets.
  Index stride_for(Index samples) const { return (round_up(tokens_ * samples, kMargin) / kMargin | 1) * kMargin; }
  Index share(Index part) const { return std::min(round_up(lanes_ * part / parts_, kMargin), lanes_); }

  // Visits a thread's share of the lanes, in stretches that are consecutive within a channel.
  template <class Visit>
  void each_stretch(Index part, Visit visit) const {
    const Index first = share(part), last = share(part + 1);
    if (!in_strips) return visit(first, last - first, first);
    for (Index lane = first; lane < last; lane += kLanes<T>) visit(lane, Index{kLanes<T>}, lane * width);
  }

  void spread(const T* line, Index lane) const {
    for (Index start = 0; start < width; start += chunk) {
      T* to = lines(start) + lane * chunk;
      const Index count = std::min(chunk, width - start);
      Index c = 0;
      for (; c + kLanes<T> <= count; c += kLanes<T>) store(to + c, load(line + start + c));
      if (c < count) store(to + c, Vec<T>{}), std::copy(line + start + c, line + start + count, to + c);
    }
  }

  const Index first_token_, tokens_, parts_, size_;
  Index lanes_ = 0;
  Buffer<T> inputs_, lines_, sums_;
  Buffer<Index> places_;  // each lane's offset in side.x
};
