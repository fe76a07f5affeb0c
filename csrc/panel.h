// A panel is up to kPanel lanes that use one row. A lane is one pair of one sample.
//
// Operands are staged as [channel][token][sample], so a run is one stretch of lanes at any batch size, and is moved
// a vector at a time. A tile is a panel's part of an operand, as [channel][kPanel].
#pragma once

#include <algorithm>

#include "call.h"

enum Role { kQueries, kKeys };

template <class T>
struct Panel {
  // The lanes of one of the panel's vectors that come from one run.
  struct Piece {
    Mask<T> lanes;
    Index source[2];  // by role: the staged lane that lines up with the vector's first
    int target;
    bool first;
  };

  Piece pieces[kPanel<T>];
  Index source[2][kPanel<T>];  // by role: each lane's staged lane
  int piece_count, lanes;
  Index row, row_ahead;  // row_ahead is the one to prefetch

  void gather(Role role, const T* staged, Index stride, Index channels, T* tile) const {
    for (int p = 0; p < piece_count; ++p) {
      const Mask<T> mask = pieces[p].lanes;
      const T* from = staged + pieces[p].source[role];
      T* to = tile + pieces[p].target;
      if (pieces[p].first) {
        for (Index c = 0; c < channels; ++c) store(to + c * kPanel<T>, keep<T>(mask, load(from + c * stride)));
      } else {
        for (Index c = 0; c < channels; ++c) add_to(to + c * kPanel<T>, keep<T>(mask, load(from + c * stride)));
      }
    }
  }

  void scatter_add(Role role, const T* tile, Index channels, T* staged, Index stride) const {
    for (int p = 0; p < piece_count; ++p) {
      const Mask<T> mask = pieces[p].lanes;
      const T* from = tile + pieces[p].target;
      T* to = staged + pieces[p].source[role];
      for (Index c = 0; c < channels; ++c) add_to(to + c * stride, keep<T>(mask, load(from + c * kPanel<T>)));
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

  void cut(Panel<T>& panel) {
    constexpr int L = kLanes<T>;
    const Index samples = block_.samples;
    panel.row = run_->row;
    panel.piece_count = panel.lanes = 0;
    while (run_ != end_ && run_->row == panel.row && panel.lanes < kPanel<T>) {
      const int at = panel.lanes, low = at % L;
      const int count = std::min<Index>(L - low, run_->length * samples - used_);
      const Index query = (run_->query - block_.first_token[kQueries]) * samples + used_;
      const Index key = (run_->key - block_.first_token[kKeys]) * samples + used_;
      panel.pieces[panel.piece_count++] = {lanes_between<T>(low, low + count), {query - low, key - low}, at - low, !low};
      for (int m = 0; m < count; ++m) panel.source[kQueries][at + m] = query + m, panel.source[kKeys][at + m] = key + m;
      panel.lanes += count;
      if ((used_ += count) == run_->length * samples) used_ = 0, ++run_;
    }
    panel.row_ahead = run_ == end_ ? panel.row : run_->row;
  }

 private:
  const Block block_;
  const Run *run_, *end_;
  Index used_ = 0;  // lanes of *run_
};
