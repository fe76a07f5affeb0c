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
        grads_(out_ * kMostLanes),
        packs_(packs(call)),
        uses_tiles_(uses_tiles(call)),
        packed_(packs_ ? (out_ + kPanel<T>) * kMostLanes : 0) {}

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

  // `left(k, vectors)` and `right` give the operands of the input channels from k on.
  template <class Left, class Right>
  INLINE void add_products(Index steps, Left left, Right right) const {
    const Index stride = staging_.padded_width;
    for (Index k = 0; k < stride; k += kPanel<T>) {
      with_vectors<T>(stride - k, [&](auto vectors) LAMBDA {
        auto emit = [sums = sums_.get() + k, stride](Index n, int v, Vec<T> sum) LAMBDA {
          add_to(sums + n * stride + v * L, sum);
        };
        const auto lines = left(k, vectors());
        if constexpr (std::is_same_v<decltype(right(0, 0)), Packed*>) {
          if (uses_tiles_) return product_by_tiles<vectors()>(lines, right, steps, 0, out_, emit);
        }
        product<T, vectors()>(lines, right, steps, 0, out_, emit);
      });
    }
  }

  void multiply() {
    const Index lanes = std::exchange(lanes_, 0);
    if constexpr (kCanPack<T>) {
      if (packs_) return multiply_packed(lanes);
    }
    auto left = [&](Index k, int) LAMBDA {
      return [lines = staging_.lines(k), at = offsets_](Index m, int v) LAMBDA { return lines + at[m] + v * L; };
    };
    add_products(lanes, left, [grads = grads_.get(), strip = out_ * L](std::size_t m, Index n) LAMBDA {
      return grads + m / L * strip + m % L + n * L;
    });
  }

  // Two lanes are a step. An odd one out goes with zeros.
  void multiply_packed(Index lanes) const {
    const Index steps = (lanes + 1) / 2;
    Packed *lines = packed_.get(), *grads = lines + kMostLanes * kPanel<T>;
    for (Index m = 0; m < lanes; m += 2 * L) {
      const T *low = grads_.get() + m * out_, *high = Index(m + L) < lanes ? low + L * out_ : low;
      const Mask<T> in_low = lanes_between<T>(0, lanes - m), in_high = lanes_between<T>(0, lanes - m - L);
      for (Index n = 0; n < out_; ++n) {
        const Vec<T> first = keep<T>(in_low, load(low + n * L)), second = keep<T>(in_high, load(high + n * L));
        store(grads + m / 2 * out_ + n * L, pack_neighbours(first, second));
      }
    }
    auto left = [&](Index k, int vectors) LAMBDA {
      for (Index m = 0; m < lanes; m += 2) {
        for (int v = 0; v < vectors; ++v) {
          const T* from = staging_.lines(k) + v * L;
          const Vec<T> second = m + 1 < lanes ? load(from + offsets_[m + 1]) : Vec<T>{};
          store(lines + m / 2 * kPanel<T> + v * L, pack_across(load(from + offsets_[m]), second));
        }
      }
      if (uses_tiles_) clear(lines + steps * kPanel<T>, (round_up(steps, kTileLines) - steps) * kPanel<T>);
      return [lines](Index m, int v) LAMBDA { return lines + m * kPanel<T> + v * L; };
    };
    add_products(steps, left, [grads, strip = out_ * L](std::size_t m, Index n) LAMBDA {
      return grads + m / L * strip + m % L + n * L;
    });
  }

  const Index in_, out_;
  const Staging<T>& staging_;
  const Buffer<T> sums_, grads_;
  const bool packs_, uses_tiles_;
  const Buffer<Packed> packed_;
  T* stored_ = nullptr;
  Index lanes_ = 0, offsets_[kMostLanes + kLanes<T>];  // of each waiting lane's line
};
