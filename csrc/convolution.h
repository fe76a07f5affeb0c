// A 3 × 3 convolution in float32, padded with zeros, by Winograd's F(4 × 4, 3 × 3) (Lavin and Gray, arXiv 1509.09308).
// A tile of 4 × 4 outputs takes 36 matrix products over the channels, where the direct sum takes 144.
// Maps are (batch, height, width, channels), with the channels in the lanes. A few tiles at a time stay in the caches.
#pragma once

#include <deque>

#include "product.h"
#include "rows.h"

struct ConvolutionCall {
  SHARED(
    Index batch, height, width, inputs, outputs, threads;
    Index flipped;      // the taps are read from the last, as for the gradient of a convolution's input
    const float* x;     // a map of `inputs` channels
    const float* taps;  // (inputs, 9, outputs). Null for their gradient, which is made from `x` and `grad`.
    const float* grad;  // a map of `outputs` channels
    float* out;         // such a map, or the taps' gradient as (outputs, 9, inputs)
  )

  bool valid() const { return std::min({batch, height, width, inputs, outputs, threads}) > 0 && !taps != !grad; }
  Index down() const { return (height + 3) / 4; }
  Index across() const { return (width + 3) / 4; }
  Index tiles() const { return batch * down() * across(); }
};

namespace winograd {

using V = Vec<float>;
constexpr int kPoints = 36;

// The transforms along one axis, at the points 0, ±1, ±2 and infinity. A gradient takes the transposed one.
struct Inputs {
  static constexpr int kFrom = 6, kTo = 6;
  static INLINE void apply(const V* d, V* t) {
    const V even = d[4] - d[2] * 4, odd = d[3] - d[1] * 4, near = d[4] - d[2], far = d[3] - d[1];
    t[0] = d[0] * 4 - d[2] * 5 + d[4], t[1] = even + odd, t[2] = even - odd;
    t[3] = near + far * 2, t[4] = near - far * 2, t[5] = d[1] * 4 - d[3] * 5 + d[5];
  }
};
struct Taps {
  static constexpr int kFrom = 3, kTo = 6;
  static INLINE void apply(const V* g, V* u) {
    const V ends = (g[0] + g[2]) * (-1.f / 6), wide = g[0] * (1.f / 24) + g[2] * (1.f / 6);
    u[0] = g[0] * 0.25f, u[1] = ends - g[1] * (1.f / 6), u[2] = ends + g[1] * (1.f / 6);
    u[3] = wide + g[1] * (1.f / 12), u[4] = wide - g[1] * (1.f / 12), u[5] = g[2];
  }
};
struct TapsGradient {
  static constexpr int kFrom = 6, kTo = 3;
  static INLINE void apply(const V* u, V* g) {
    const V near = u[1] + u[2], far = u[3] + u[4];
    g[0] = u[0] * 0.25f - near * (1.f / 6) + far * (1.f / 24);
    g[1] = (u[2] - u[1]) * (1.f / 6) + (u[3] - u[4]) * (1.f / 12), g[2] = (far - near) * (1.f / 6) + u[5];
  }
};
struct Outputs {
  static constexpr int kFrom = 6, kTo = 4;
  static INLINE void apply(const V* m, V* y) {
    const V near = m[1] + m[2], far = m[3] + m[4], odd = m[1] - m[2], wide = m[3] - m[4];
    y[0] = m[0] + near + far, y[1] = odd + wide * 2, y[2] = near + far * 4, y[3] = odd + wide * 8 + m[5];
  }
};
struct OutputsGradient {
  static constexpr int kFrom = 4, kTo = 6;
  static INLINE void apply(const V* y, V* m) {
    const V even = y[0] + y[2], odd = y[1] + y[3], wide = y[0] + y[2] * 4, steep = y[1] + y[3] * 4;
    m[0] = y[0], m[1] = even + odd, m[2] = even - odd, m[3] = wide + steep * 2, m[4] = wide - steep * 2, m[5] = y[3];
  }
};

// A transform along both axes of a square, whose entries are numbered row by row.
template <class Line, class Get, class Put>
INLINE void transform(Get get, Put put) {
  V half[Line::kTo][Line::kFrom], from[Line::kFrom], to[Line::kTo];
  for (int j = 0; j < Line::kFrom; ++j) {
    UNROLL for (int i = 0; i < Line::kFrom; ++i) from[i] = get(i * Line::kFrom + j);
    Line::apply(from, to);
    UNROLL for (int i = 0; i < Line::kTo; ++i) half[i][j] = to[i];
  }
  for (int i = 0; i < Line::kTo; ++i) {
    Line::apply(half[i], to);
    UNROLL for (int j = 0; j < Line::kTo; ++j) put(i * Line::kTo + j, to[j]);
  }
}

// A matrix for each point. Rows and matrices lie an odd number of cache lines apart, so that they use all sets.
struct Planes {
  const Index lanes, stride, apart;
  const Buffer<float> data;

  Planes(Index rows, Index columns)
      : lanes(round_up(columns, kLanes<float>)), stride(odd(lanes)), apart(odd(rows * stride)), data(kPoints * apart) {}
  INLINE float* at(int point, Index row = 0) const { return data.get() + point * apart + row * stride; }
  static Index odd(Index floats) { return (round_up(floats, 16) / 16 | 1) * 16; }
};

class TileWorker {
 public:
  explicit TileWorker(const ConvolutionCall& call)
      : call_(call),
        most_(std::min<Index>(call.grad ? 96 : 48, round_up(call.tiles(), kColumns))),
        inputs_(most_, call.inputs),
        outputs_(most_, call.outputs),
        outside_(2 * std::max(call.inputs, call.outputs)) {
    clear(outside_.get(), std::max(call.inputs, call.outputs));
  }

  void convolve(const Planes& taps, Index first, Index last) const {
    in_chunks(first, last, [&](Index start, Index count) {
      gather<Inputs>(call_.x, call_.inputs, inputs_, start, count);
      for (int p = 0; p < kPoints; ++p) {
        multiply<false>(taps.at(p), taps.stride, taps.lanes, inputs_.at(p), 1, inputs_.stride, call_.inputs, count, outputs_.at(p));
      }
      scatter(start, count);
    });
  }

  void sum_gradients(const Planes& sums, Index first, Index last) const {
    in_chunks(first, last, [&](Index start, Index count) {
      gather<Inputs>(call_.x, call_.inputs, inputs_, start, count);
      gather<OutputsGradient>(call_.grad, call_.outputs, outputs_, start, count);
      const auto sum = start == first ? multiply<false> : multiply<true>;
      for (int p = 0; p < kPoints; ++p) {
        sum(inputs_.at(p), sums.stride, sums.lanes, outputs_.at(p), outputs_.stride, 1, count, call_.outputs, sums.at(p));
      }
    });
  }

 private:
  template <class Visit>
  INLINE void in_chunks(Index first, Index last, Visit visit) const {
    const Index chunks = (last - first - 1) / most_ + 1, size = round_up((last - first - 1) / chunks + 1, kColumns);
    for (Index start = first; start < last; start += size) visit(start, std::min(size, last - start));
  }

  // The pixels of a tile, with its rim if the side is 6. One that is off the map is at `outside`.
  template <int kSide, class T>
  INLINE void locate(Index tile, T* map, Index channels, T* outside, T** pixels) const {
    const Index across = call_.across(), down = call_.down(), height = call_.height, width = call_.width;
    const Index image = tile / across / down, top = tile / across % down * 4 - kSide / 6, left = tile % across * 4 - kSide / 6;
    for (Index i = top; i < top + kSide; ++i) {
      for (Index j = left; j < left + kSide; ++j) {
        *pixels++ = i >= 0 && i < height && j >= 0 && j < width ? map + ((image * height + i) * width + j) * channels : outside;
      }
    }
  }

  template <class Line>
  NOINLINE void gather(const float* map, Index channels, const Planes& planes, Index start, Index count) const {
    for (Index row = 0; row < count; ++row) {
      const float* pixels[kPoints];
      locate<Line::kFrom, const float>(start + row, map, channels, outside_.get(), pixels);
      along(channels, [&, to = planes.at(0, row), apart = planes.apart](auto lanes) LAMBDA {
        transform<Line>([&](int i) LAMBDA { return lanes.get(pixels[i]); },
                        [&](int p, V value) LAMBDA { store(to + p * apart + lanes.first, value); });
      });
    }
  }

  NOINLINE void scatter(Index start, Index count) const {
    for (Index row = 0; row < count; ++row) {
      float* pixels[16];
      locate<4>(start + row, call_.out, call_.outputs, outside_.get() + std::max(call_.inputs, call_.outputs), pixels);
      along(call_.outputs, [&, from = outputs_.at(0, row), apart = outputs_.apart](auto lanes) LAMBDA {
        transform<Outputs>([&](int p) LAMBDA { return load(from + p * apart + lanes.first); },
                           [&](int i, V value) LAMBDA { lanes.put(pixels[i], value); });
      });
    }
  }

  const ConvolutionCall& call_;
  const Index most_;  // tiles in a chunk
  const Planes inputs_, outputs_;
  const Buffer<float> outside_;  // zeros to read, and then room to write
};

inline void transform_taps(const ConvolutionCall& call, const Planes& planes, Index first, Index last) {
  for (Index k = first; k < last; ++k) {
    const float* const from = call.taps + k * 9 * call.outputs;
    along(call.outputs, [&](auto lanes) LAMBDA {
      transform<Taps>([&](int i) LAMBDA { return lanes.get(from + (call.flipped ? 8 - i : i) * call.outputs); },
                      [&](int p, V value) LAMBDA { store(planes.at(p, k) + lanes.first, value); });
    });
  }
}

inline void add_gradients(const ConvolutionCall& call, const std::deque<Planes>& parts, Index first, Index last) {
  const Planes& sums = parts[0];
  for (Index k = first; k < last; ++k) {
    for (auto part = parts.begin() + 1; part != parts.end(); ++part) {
      for (int p = 0; p < kPoints; ++p) {
        for (Index c = 0; c < sums.lanes; c += kLanes<float>) add_to(sums.at(p, k) + c, load(part->at(p, k) + c));
      }
    }
    along(call.inputs, [&](auto lanes) LAMBDA {
      transform<TapsGradient>([&](int p) LAMBDA { return load(sums.at(p, k) + lanes.first); },
                              [&](int i, V value) LAMBDA { lanes.put(call.out + (k * 9 + i) * call.inputs, value); });
    });
  }
}

}  // namespace winograd

inline void run_convolution(const ConvolutionCall& call) {
  using namespace winograd;
  const Index threads = std::clamp<Index>(call.tiles() / (call.grad ? 24 : 8), 1, call.threads);
  std::deque<TileWorker> workers;
  for (Index part = 0; part < threads; ++part) workers.emplace_back(call);
  if (call.taps) {
    const Planes taps(call.inputs, call.outputs);
    in_shares(call.inputs, call.threads, [&](Index, Index first, Index last) { transform_taps(call, taps, first, last); });
    return in_shares(call.tiles(), threads, [&](Index part, Index first, Index last) { workers[part].convolve(taps, first, last); });
  }
  std::deque<Planes> sums;
  for (Index part = 0; part < threads; ++part) sums.emplace_back(call.outputs, call.inputs);
  in_shares(call.tiles(), threads, [&](Index part, Index first, Index last) { workers[part].sum_gradients(sums[part], first, last); });
  in_shares(call.outputs, call.threads, [&](Index, Index first, Index last) { add_gradients(call, sums, first, last); });
}
