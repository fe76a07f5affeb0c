// A panel is up to kPanel lanes that use one row. A lane is one pair of one sample.
//
// The lanes of an operand are staged token by token, with the samples inside, so a run is one stretch of lanes at any
// batch size. Kernels work on strips: one vector of lanes for all channels, as [channel][lane].
#pragma once

#include <algorithm>

#include "call.h"

enum Role { kQueries, kKeys };

// A panel's part of an operand.
template <class T>
struct Strips {
  T* data[kVectors];

  // Strips that lie one after another.
  static Strips from(T* start, Index channels) {
    return {{start, start + channels * kLanes<T>, start + 2 * channels * kLanes<T>}};
  }
  INLINE Strips from_channel(Index first) const { return {{at(first, 0), at(first, 1), at(first, 2)}}; }
  INLINE T* at(Index channel, int vector) const { return data[vector] + channel * kLanes<T>; }
};

template <class T>
struct Panel {
  // The lanes [low, high) of one of the panel's vectors, which come from one run.
  struct Piece {
    int vector, low, high;
    Index source[2];  // by role: the staged lane that lines up with the vector's first
  };

  Piece pieces[kPanel<T>];
  int piece_count, lanes;
  Index row, row_ahead;  // row_ahead is the one to prefetch

  // `staged` is [channel][lane], with channels `stride` apart.
  void gather(Role role, const T* staged, Index stride, Index channels, const Strips<T> to) const {
    for (int p = 0; p < piece_count; ++p) {
      const Mask<T> mask = lanes_between<T>(pieces[p].low, pieces[p].high);
      const T* from = staged + pieces[p].source[role];
      T* strip = to.data[pieces[p].vector];
      if (pieces[p].low == 0) {
        for (Index c = 0; c < channels; ++c) store(strip + c * kLanes<T>, keep<T>(mask, load(from + c * stride)));
      } else {
        for (Index c = 0; c < channels; ++c) add_to(strip + c * kLanes<T>, keep<T>(mask, load(from + c * stride)));
      }
    }
  }

  void scatter_add(Role role, const Strips<T> from, Index channels, T* staged, Index stride) const {
    for (int p = 0; p < piece_count; ++p) {
      const Mask<T> mask = lanes_between<T>(pieces[p].low, pieces[p].high);
      const T* strip = from.data[pieces[p].vector];
      T* to = staged + pieces[p].source[role];
      for (Index c = 0; c < channels; ++c) add_to(to + c * stride, keep<T>(mask, load(strip + c * kLanes<T>)));
    }
  }
};

constexpr Index kMostSamples = 128;

// The samples that are staged together, and the first staged token of each role.
struct Block {
  Index first_sample, samples, first_token[2];
};

// Cuts runs into panels, in order.
template <class T>
class PanelCutter {
 public:
  PanelCutter(Block block, const Run* begin, const Run* end) : block_(block), run_(begin), end_(end) {}

  bool done() const { return run_ == end_; }

  INLINE void cut(Panel<T>& panel) {
    constexpr int L = kLanes<T>;
    const Index samples = block_.samples, row = run_->row;
    int pieces = 0, lanes = 0;
    while (run_ != end_ && run_->row == row && lanes < kPanel<T>) {
      const int low = lanes % L, count = std::min<Index>(L - low, run_->length * samples - used_);
      const Index query = (run_->query - block_.first_token[kQueries]) * samples + used_;
      const Index key = (run_->key - block_.first_token[kKeys]) * samples + used_;
      panel.pieces[pieces++] = {lanes / L, low, low + count, {query - low, key - low}};
      lanes += count;
      if ((used_ += count) == run_->length * samples) used_ = 0, ++run_;
    }
    panel.piece_count = pieces, panel.lanes = lanes;
    panel.row = row, panel.row_ahead = run_ == end_ ? row : run_->row;
  }

 private:
  const Block block_;
  const Run *run_, *end_;
  Index used_ = 0;  // lanes of *run_
};
