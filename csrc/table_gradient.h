// One thread's sum of inputsᵀ · grad over a row. Input channels fill the lanes here, so the sum is kept transposed.
//
// A product loads and stores the whole sum, so it waits until several panels' gradients have come in.
#pragma once

#include "product.h"
#include "staging.h"

template <class T>
class TableGradient {
 public:
  TableGradient(const Call& call, const Staging<T>& staging)
      : in_(call.width_in),
        out_(staging.side.table_grad ? call.width_out : 0),
        staging_(staging),
        sums_(out_ * staging.padded_width),
        grads_(out_ * kMostLanes) {}

  // Where the next panel's gradient goes, before `add`.
  Strips<T> next() const { return Strips<T>::from(grads_.get() + lanes_ * out_, out_); }

  INLINE void add(const Panel<T>& panel, Role role) {
    for (int p = 0; p < panel.piece_count; ++p) {
      const auto piece = panel.pieces[p];
      Index* offsets = offsets_ + lanes_ + piece.vector * kLanes<T> + piece.low;
      const Index chunk = staging_.chunk, first = (piece.source[role] + piece.low) * chunk;
      UNROLL for (int m = 0; m < kLanes<T>; ++m) offsets[m] = first + m * chunk;  // the next piece overwrites the excess
    }
    if ((lanes_ += panel.lanes) == kMostLanes) multiply();
  }

  void begin_row(Index row, bool first_block) {
    if (!out_) return;
    stored_ = static_cast<T*>(staging_.side.table_grad) + row * in_ * out_;
    first_block ? clear(sums_.get(), out_ * staging_.padded_width) : transpose<T>(in_, out_, stored(), summed());
  }

  void end_row() {
    if (lanes_) multiply();
    if (out_) transpose<T>(out_, in_, summed(), stored());
  }

 private:
  static constexpr std::size_t L = kLanes<T>;
  static constexpr Index kMostLanes = kVectors * 192 / sizeof(T);  // a whole number of panels, whose lines fit in L1

  auto stored() const {
    return [stored = stored_, stride = out_](Index k) { return stored + k * stride; };
  }
  auto summed() const {
    return [sums = sums_.get(), stride = staging_.padded_width](Index n) { return sums + n * stride; };
  }

  void multiply() {
    const Index stride = staging_.padded_width;
    for (Index k = 0; k < stride; k += kPanel<T>) {
      T* sums = sums_.get() + k;
      with_vectors<T>(stride - k, [&](auto vectors) LAMBDA {
        auto left = [lines = staging_.lines(k), offsets = offsets_](Index m, int v) LAMBDA {
          return lines + offsets[m] + v * L;
        };
        auto right = [grads = grads_.get(), strip = out_ * L](std::size_t m, Index n) LAMBDA {
          return grads + m / L * strip + m % L + n * L;
        };
        auto emit = [sums, stride](Index n, int v, Vec<T> sum) LAMBDA { add_to(sums + n * stride + v * L, sum); };
        product<T, vectors()>(left, right, lanes_, 0, out_, emit);
      });
    }
    lanes_ = 0;
  }

  const Index in_, out_;
  const Staging<T>& staging_;
  const Buffer<T> sums_, grads_;
  T* stored_ = nullptr;
  Index lanes_ = 0, offsets_[kMostLanes + kLanes<T>];  // of each waiting lane's line
};
