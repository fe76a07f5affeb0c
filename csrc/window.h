// Depthwise sums over a window of offsets, with RoPE or a gate, and their gradients. ops/window defines them:
//   out_i = RoPE(base_i + gate_i ⊙ Σ_δ x_{i−δ} ⊙ weight[δ])
#pragma once

#include <cmath>
#include <complex>
#include <deque>

#include "threads.h"

// (batch, tokens, channels), with the channels contiguous.
struct Rows {
  SHARED(
    void* data;
    Index batch_stride, token_stride;
  )

  template <class T>
  T* at(Index b, Index token) const { return static_cast<T*>(data) + b * batch_stride + token * token_stride; }
};

constexpr int kAxes = 3, kMostParts = 4, kRotatedParts = 2;

struct WindowCall {
  SHARED(
    Index batch, tokens, threads;
    Index first, count;        // the tokens that get an output
    Index parts, ends[4];      // x is `parts` features side by side, each with its own output
    Index head_dim, position;  // for RoPE on the first two parts, unless head_dim is 0; and the position of x's first token
    Index grid[3], behind[3], ahead[3];  // δ runs from −ahead to behind. Missing axes come first, of size 1.
    Index rank, class_token, causal;
    const void* weight;  // (offsets, parts × width), or null for no sum
    void* weight_grad;
    Rows x, x_grad;        // a call with x_grad is a backward call
    Rows base;             // forward, with a gate. With no gate the base is x.
    Rows gate, gate_grad;  // with one part only
    Rows out[4];           // written forward. Backward: their gradients, read.
  )

  Index start(Index part) const { return part ? ends[part - 1] : 0; }
  Index width(Index part) const { return ends[part] - start(part); }
  Index channels() const { return ends[parts - 1]; }
  Index extent(int axis) const { return behind[axis] + ahead[axis] + 1; }
  // A causal window lacks the rows before that of the zero offset.
  Index skipped() const { return causal ? (ahead[0] * extent(1) + ahead[1]) * extent(2) + ahead[2] : 0; }
  Index offsets() const { return weight ? extent(0) * extent(1) * extent(2) - skipped() : 0; }

  bool valid() const {
    if (std::min({batch, threads, count, parts, rank}) < 1 || parts > kMostParts || rank > kAxes) return false;
    for (Index part = 0; part < parts; ++part) {
      if (width(part) < 1 || (head_dim && part < kRotatedParts && width(part) % head_dim)) return false;
    }
    return first >= 0 && first + count <= tokens && tokens == grid[0] * grid[1] * grid[2] + class_token;
  }
};

// kSize bytes of channels from `start` on, kCount times over.
template <class T, int kSize, int kCount>
struct Channels {
  using Vector = typename Simd<T, kSize>::Vec;
  using Unaligned = typename Simd<T, kSize>::Unaligned;
  static constexpr int count = kCount, lanes = kSize / sizeof(T);
  Index start;

  INLINE Vector get(const T* row, int v) const { return *reinterpret_cast<const Unaligned*>(row + start + v * lanes); }
  INLINE void set(T* row, int v, Vector x) const { *reinterpret_cast<Unaligned*>(row + start + v * lanes) = x; }
};

// Covers `width` channels with the largest pieces that fit.
template <class T, class Body>
INLINE void each_piece(Index width, Body body) {
  constexpr int L = kLanes<T>, kShort = 16 / sizeof(T);
  Index c = 0;
  for (; width % (6 * L) == 0 && c < width; c += 6 * L) body(Channels<T, kBytes, 6>{c});
  for (; c + 4 * L <= width; c += 4 * L) body(Channels<T, kBytes, 4>{c});
  if (c + 2 * L <= width) body(Channels<T, kBytes, 2>{c}), c += 2 * L;
  if (c + L <= width) body(Channels<T, kBytes, 1>{c}), c += L;
  for (; c + kShort <= width; c += kShort) body(Channels<T, 16, 1>{c});
  for (; c < width; ++c) body(Channels<T, sizeof(T), 1>{c});
}

// Each token's cosines, then its sines. The axes share the frequencies evenly, and a class token is not turned.
template <class T>
std::vector<T> rotations(const WindowCall& c) {
  const Index half = c.head_dim / 2;
  std::vector<T> table(c.head_dim ? c.tokens * c.head_dim : 0);
  if (c.class_token && c.head_dim) std::fill_n(table.data(), half, T(1));
  std::vector<std::complex<double>> steps, turns;
  for (Index axis = 0, done = 0, line = c.tokens - c.class_token; axis < c.rank && half && line; ++axis) {
    const Index count = half / c.rank + (axis < half % c.rank), size = c.grid[kAxes - c.rank + axis];
    line /= size;
    steps.resize(count), turns.resize(count);
    for (Index f = 0; f < count; ++f) {
      const double frequency = std::pow(10000.0, -double(f) / count);
      steps[f] = std::polar(1.0, frequency), turns[f] = std::polar(1.0, frequency * c.position);
    }
    for (Index place = 0; place < size; ++place) {
      for (Index start = c.class_token + place * line; start < c.tokens; start += size * line) {
        for (Index token = start; token < start + line; ++token) {
          T* row = table.data() + token * c.head_dim + done;
          for (Index f = 0; f < count; ++f) row[f] = turns[f].real(), row[half + f] = turns[f].imag();
        }
      }
      for (Index f = 0; f < count; ++f) turns[f] *= steps[f];
    }
    done += count;
  }
  return table;
}

// Works on a tile of one sample's tokens at a time. Both directions gather, so no two tiles write the same place.
template <class T>
class WindowWorker {
 public:
  WindowWorker(const WindowCall& call, const T* rotations, Index tile, Index halo)
      : c_(call),
        rotations_(rotations),
        channels_(call.channels()),
        halo_(halo),
        taps_(call.offsets()),
        sums_grad_(call.x_grad.data ? std::min(tile + 2 * halo, call.count) * channels_ : 0),
        weight_grad_(call.x_grad.data ? call.offsets() * channels_ : 0) {}

  void forward(Index b, Index start, Index stop) {
    for (Index i = start; i < stop; ++i) {
      find_taps(i, -1);
      for (Index part = 0; part < c_.parts; ++part) {
        const T* x = c_.x.at<T>(b, i) + c_.start(part);
        const T* gate = c_.gate.data ? c_.gate.at<T>(b, i - c_.first) : nullptr;
        const T* base = gate ? c_.base.at<T>(b, i - c_.first) : x;
        T* out = c_.out[part].at<T>(b, i - c_.first);
        const bool summed = c_.weight || !is_rotated(part);
        if (summed) {
          window_sums(x, part, [&](auto piece, int v, auto sum) LAMBDA {
            piece.set(out, v, piece.get(base, v) + (gate ? piece.get(gate, v) * sum : sum));
          });
        }
        if (is_rotated(part)) rotate(summed ? out : x, out, c_.width(part), i, 1);
      }
    }
  }

  void backward(Index b, Index start, Index stop) {
    const Index low = std::max(start - halo_, c_.first), high = std::min(stop + halo_, c_.first + c_.count);
    for (Index i = low; i < high; ++i) undo_rope_and_gate(b, i, start <= i && i < stop, sums_grad(i - low));
    for (Index j = start; j < stop; ++j) {
      find_taps(j, 1);
      const T *x = c_.x.at<T>(b, j), *weight = static_cast<const T*>(c_.weight);
      const T* own = !c_.gate.data && low <= j && j < high ? sums_grad(j - low) : nullptr;
      const T* lowest = sums_grad_.get();
      T *x_grad = c_.x_grad.at<T>(b, j), *weight_grad = weight_grad_.data();
      const Tap *taps = taps_.data(), *end = taps + tap_count_;  // their shifts ascend
      while (taps != end && j + taps->shift < low) ++taps;
      while (taps != end && j + end[-1].shift >= high) --end;
      const Index channels = channels_, place = j - low;
      each_piece<T>(channels, [&](auto piece) LAMBDA {
        typename decltype(piece)::Vector sums[piece.count] = {}, inputs[piece.count] = {};
        UNROLL for (int v = 0; v < piece.count; ++v) {
          if (own) sums[v] = piece.get(own, v);
          if (weight) inputs[v] = piece.get(x, v);
        }
        for (const Tap* tap = taps; tap != end; ++tap) {
          const T *from = lowest + (place + tap->shift) * channels, *row = weight + tap->row;
          T* row_grad = weight_grad + tap->row;
          UNROLL for (int v = 0; v < piece.count; ++v) {
            const auto grad = piece.get(from, v);
            sums[v] += grad * piece.get(row, v);
            piece.set(row_grad, v, piece.get(row_grad, v) + grad * inputs[v]);
          }
        }
        UNROLL for (int v = 0; v < piece.count; ++v) piece.set(x_grad, v, sums[v]);
      });
    }
  }

  void add_weight_grad(T* to) const {
    for (std::size_t i = 0; i < weight_grad_.size(); ++i) to[i] += weight_grad_[i];
  }

 private:
  struct Tap {
    Index shift, row;  // from this token to the other, and where the offset's weights start
  };

  struct Reach {
    int sign = 0;
    Index from[kAxes] = {}, stop[kAxes] = {};  // the offsets that stay on the grid
  };

  bool is_rotated(Index part) const { return c_.head_dim && part < kRotatedParts; }
  T* sums_grad(Index place) const { return sums_grad_.get() + place * channels_; }

  // Lists the tokens at `token + sign · δ` that lie on the grid. Most tokens have the same list as the one before.
  INLINE void find_taps(Index token, int sign) {
    Reach reach = {sign};
    if (c_.weight && token >= c_.class_token) {
      if (token != last_token_ + 1) {
        Index rest = token - c_.class_token;
        for (int axis = kAxes - 1; axis >= 0; rest /= c_.grid[axis--]) place_[axis] = rest % c_.grid[axis];
      } else {
        for (int axis = kAxes - 1; axis >= 0 && ++place_[axis] == c_.grid[axis]; --axis) place_[axis] = 0;
      }
      last_token_ = token;
      UNROLL for (int axis = 0; axis < kAxes; ++axis) {
        const Index before = place_[axis], after = c_.grid[axis] - 1 - before;
        reach.from[axis] = -std::min(c_.ahead[axis], sign < 0 ? after : before);
        reach.stop[axis] = 1 + std::min(c_.behind[axis], sign < 0 ? before : after);
      }
    }
    bool same = sign == reach_.sign;
    UNROLL for (int axis = 0; axis < kAxes; ++axis) same &= reach.from[axis] == reach_.from[axis] && reach.stop[axis] == reach_.stop[axis];
    if (!same) list_taps(reach);
  }

  void list_taps(const Reach& reach) {
    Tap* tap = taps_.data();
    const Index skipped = c_.skipped(), channels = channels_;
    for (Index d0 = reach.from[0]; d0 < reach.stop[0]; ++d0) {
      for (Index d1 = reach.from[1]; d1 < reach.stop[1]; ++d1) {
        const Index line = (d0 * c_.grid[1] + d1) * c_.grid[2];
        const Index centre = ((d0 + c_.ahead[0]) * c_.extent(1) + d1 + c_.ahead[1]) * c_.extent(2) + c_.ahead[2] - skipped;
        for (Index d2 = std::max(reach.from[2], -centre); d2 < reach.stop[2]; ++d2) {
          *tap++ = {reach.sign * (line + d2), (centre + d2) * channels};
        }
      }
    }
    tap_count_ = tap - taps_.data(), reach_ = reach;
  }

  // Calls emit(piece, v, sum) with the sum over the listed taps, for each vector of one part's channels.
  template <class Emit>
  INLINE void window_sums(const T* x, Index part, Emit emit) const {
    const T* weight = c_.weight ? static_cast<const T*>(c_.weight) + c_.start(part) : nullptr;
    const Tap *const taps = taps_.data(), *const end = taps + tap_count_;
    const Index stride = c_.x.token_stride;
    each_piece<T>(c_.width(part), [&](auto piece) LAMBDA {
      typename decltype(piece)::Vector sums[piece.count] = {};
      for (const Tap* tap = taps; tap != end; ++tap) {
        const T *from = x + tap->shift * stride, *row = weight + tap->row;
        UNROLL for (int v = 0; v < piece.count; ++v) sums[v] += piece.get(from, v) * piece.get(row, v);
      }
      UNROLL for (int v = 0; v < piece.count; ++v) emit(piece, v, sums[v]);
    });
  }

  // `from` may be `to`. A direction of −1 turns back.
  INLINE void rotate(const T* from, T* to, Index width, Index token, T direction) const {
    const Index head_dim = c_.head_dim, half = head_dim / 2;
    const T* angles = rotations_ + token * head_dim;
    each_piece<T>(half, [&](auto piece) LAMBDA {
      UNROLL for (int v = 0; v < piece.count; ++v) {
        const auto cos = piece.get(angles, v), sin = piece.get(angles + half, v) * direction;
        for (Index head = 0; head < width; head += head_dim) {
          const auto a = piece.get(from + head, v), b = piece.get(from + head + half, v);
          piece.set(to + head, v, a * cos - b * sin), piece.set(to + head + half, v, b * cos + a * sin);
        }
      }
    });
    for (Index last = head_dim - 1; head_dim % 2 && last < width; last += head_dim) to[last] = from[last];
  }

  // From the gradient of token i's output to that of its sums and, if the token is this tile's, that of its gate.
  void undo_rope_and_gate(Index b, Index i, bool owned, T* to) {
    for (Index part = 0; part < c_.parts; ++part) {
      const T* grad = c_.out[part].at<T>(b, i - c_.first);
      if (is_rotated(part)) rotate(grad, to + c_.start(part), c_.width(part), i, -1);
      else if (!c_.gate.data) std::copy_n(grad, c_.width(part), to + c_.start(part));
    }
    if (!c_.gate.data) return;
    const T *grad = c_.out[0].at<T>(b, i - c_.first), *gate = c_.gate.at<T>(b, i - c_.first);
    T* gate_grad = c_.gate_grad.at<T>(b, i - c_.first);
    find_taps(i, -1);
    window_sums(c_.x.at<T>(b, i), 0, [&](auto piece, int v, auto sum) LAMBDA {
      piece.set(to, v, piece.get(grad, v) * piece.get(gate, v));
      if (owned) piece.set(gate_grad, v, piece.get(grad, v) * sum);
    });
  }

  const WindowCall& c_;
  const T* const rotations_;
  const Index channels_, halo_;
  std::vector<Tap> taps_;
  Index tap_count_ = 0, last_token_ = -2, place_[kAxes] = {};
  Reach reach_;  // of the listed taps
  const Buffer<T> sums_grad_;  // for a tile and the tokens that reach it
  std::vector<T> weight_grad_;
};

template <class T>
void run_window(const WindowCall& c) {
  constexpr Index kSmallestTile = 128, kChannelsWorthAThread = 1 << 14;
  Index halo = 0;  // the most tokens that an offset spans
  for (int axis = 0; axis < kAxes; ++axis) halo = halo * c.grid[axis] + std::max(c.behind[axis], c.ahead[axis]);
  const bool backward = c.x_grad.data;
  const Index first = backward ? 0 : c.first, count = backward ? c.tokens : c.count;
  const Index tiles = std::max<Index>(count / std::max(kSmallestTile, 8 * halo), 1), items = c.batch * tiles;
  const Index parts = std::clamp<Index>(c.batch * count * c.channels() / kChannelsWorthAThread, 1, std::min(c.threads, items));
  const std::vector<T> angles = rotations<T>(c);
  std::deque<WindowWorker<T>> workers;
  for (Index part = 0; part < parts; ++part) workers.emplace_back(c, angles.data(), count / tiles + 1, halo);
  in_parallel(parts, [&](Index part) {
    for (Index item = items * part / parts; item < items * (part + 1) / parts; ++item) {
      const Index b = item / tiles, start = first + count * (item % tiles) / tiles, stop = first + count * (item % tiles + 1) / tiles;
      backward ? workers[part].backward(b, start, stop) : workers[part].forward(b, start, stop);
    }
  });
  if (!c.weight_grad) return;
  clear(static_cast<T*>(c.weight_grad), c.offsets() * c.channels());
  for (const auto& worker : workers) worker.add_weight_grad(static_cast<T*>(c.weight_grad));
}
