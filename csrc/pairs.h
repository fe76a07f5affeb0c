// A block of samples' scores or weights, staged as [head][pair][sample] with the pairs in the order of the runs.
// So a panel's lanes are consecutive here. A kernel's results replace its inputs.
#pragma once

#include "panel.h"
#include "system.h"
#include "transpose.h"

template <class T>
class PairStaging {
 public:
  PairStaging(const Call& call, Index most_samples, Index parts)
      : call_(call),
        plane_(call.queries.tokens * call.keys.tokens),
        parts_(parts),
        starts_(first_slots(call)),
        stride_(round_up(starts_.back() * most_samples, kLanes<T>)),
        by_place_(most_samples >= 4 && 4 * starts_.back() >= plane_),
        staged_(call.heads * stride_),
        slots_(by_place_ ? plane_ : 0, -1) {
    if (by_place_) each_pair(0, call.run_count, [&](Index slot, Index place) { slots_[place] = slot; });
    if (call.pairs_out) prefer_huge_pages(call.pairs_out, call.batch * call.heads * plane_ * sizeof(T));
  }

  Index first_slot(Index run) const { return starts_[run]; }
  Index stride() const { return stride_; }
  T* lanes(Index head) const { return staged_.get() + head * stride_; }

  void stage(const Block& block, Index part) const {
    if (call_.pairs_in) move<true>(static_cast<const T*>(call_.pairs_in), block, part);
  }

  void finish(const Block& block, Index part) const {
    if (call_.pairs_out) move<false>(static_cast<T*>(call_.pairs_out), block, part);
  }

  // Where the pairs are few, finish() visits only those, so the rest of the output is zeroed first.
  void clear_output(Index part) const {
    if (!call_.pairs_out || by_place_) return;
    const Index size = call_.batch * call_.heads * plane_, first = size * part / parts_;
    clear(static_cast<T*>(call_.pairs_out) + first, size * (part + 1) / parts_ - first);
  }

 private:
  static std::vector<Index> first_slots(const Call& call) {
    std::vector<Index> starts(call.run_count + 1);
    for (Index i = 0; i < call.run_count; ++i) starts[i + 1] = starts[i] + call.runs[i].length;
    return starts;
  }

  template <class Visit>
  void each_pair(Index first_run, Index last_run, Visit visit) const {
    const Index keys = call_.keys.tokens;
    for (Index i = first_run; i < last_run; ++i) {
      const Run run = call_.runs[i];
      for (Index t = 0; t < run.length; ++t) visit(starts_[i] + t, (run.query + t) * keys + run.key + t);
    }
  }

  template <bool kIn, class Outer>
  void move(Outer* tensor, const Block& block, Index part) const {
    const Index samples = block.samples, sample_stride = call_.heads * plane_;
    const Index total = by_place_ ? plane_ : call_.run_count;
    const Index first = total * part / parts_, last = total * (part + 1) / parts_;
    T nowhere[kMostSamples] = {};  // stands in for the pairs that no run has
    for (Index h = 0; h < call_.heads; ++h) {
      Outer* outer = tensor + block.first_sample * sample_stride + h * plane_;
      T* inner = lanes(h);
      if (by_place_) {
        auto sample = [=](Index b) { return outer + b * sample_stride + first; };
        auto pair = [=, &nowhere, slots = slots_.data() + first](Index p) {
          return slots[p] < 0 ? nowhere : inner + slots[p] * samples;
        };
        if constexpr (kIn) transpose<T>(samples, last - first, sample, pair);
        else transpose<T>(last - first, samples, pair, sample);
        continue;
      }
      each_pair(first, last, [=](Index slot, Index place) {
        for (Index b = 0; b < samples; ++b) {
          if constexpr (kIn) inner[slot * samples + b] = outer[b * sample_stride + place];
          else outer[b * sample_stride + place] = inner[slot * samples + b];
        }
      });
    }
  }

  const Call& call_;
  const Index plane_, parts_;
  const std::vector<Index> starts_;  // each run's first slot
  const Index stride_;
  const bool by_place_;  // whether to walk the whole queries x keys plane, in vectors, rather than the runs
  const Buffer<T> staged_;
  std::vector<Index> slots_;  // by place in the plane, or -1
};
