// Depthwise sums over a window of offsets, with RoPE or a gate, and their gradients. ops/window defines them:
//   out_i = RoPE(base_i + gate_i ⊙ Σ_δ x_{i−δ} ⊙ weight[δ])
// Tokens stream past once. Lines of bfloat16 are widened as they come and rounded as they leave, within the first cache.
#pragma once

#include <cmath>
#include <complex>
#include <deque>
#include <functional>

#include "threads.h"
#include "view.h"

constexpr int kAxes = 3, kMostParts = 4, kRotatedParts = 2;

struct WindowCall {
  SHARED(
    Index batch, tokens, threads;
    Index first, count;        // the tokens that get an output
    Index parts, ends[4];      // x is `parts` features side by side, each with its own output
    Index head_dim, position;  // for RoPE on the first two parts, unless head_dim is 0; and the position of x's first token
    Index grid[3], behind[3], ahead[3];  // δ runs from −ahead to behind. Missing axes come first, of size 1.
    Index rank, class_token, causal;
    const Index* documents;  // (batch, tokens), or null. A sum takes only the tokens that have its own token's number.
    const void* weight;      // (offsets, parts × width), never bfloat16, or null for no sum
    void* weight_grad;
    View x, x_grad;        // (batch, tokens, channels): a call with x_grad is a backward call
    View base;             // forward, with a gate, or null. With no gate the base is x.
    View gate, gate_grad;  // with one part only
    View out[4];           // written forward. Backward: their gradients, read.
  )

  Index start(Index part) const { return part ? ends[part - 1] : 0; }
  Index width(Index part) const { return ends[part] - start(part); }
  Index channels() const { return ends[parts - 1]; }
  Index extent(int axis) const { return behind[axis] + ahead[axis] + 1; }
  // A causal window lacks the rows before that of the zero offset.
  Index skipped() const { return causal ? (ahead[0] * extent(1) + ahead[1]) * extent(2) + ahead[2] : 0; }
  Index offsets() const { return weight ? extent(0) * extent(1) * extent(2) - skipped() : 0; }
  // The most tokens that an offset spans, for `behind` or `ahead`.
  Index span(const Index (&side)[kAxes]) const { return std::min((side[0] * grid[1] + side[1]) * grid[2] + side[2], tokens); }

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

  // The address is opaque, or GCC would compute each vector's own and run out of registers.
  INLINE Unaligned* of(const T* line) const {
    asm("" : "+r"(line += start));
    return reinterpret_cast<Unaligned*>(const_cast<T*>(line));
  }
};

// Covers `width` channels with pieces of up to kMost vectors. With kOverlap the last vector may take some channels again.
template <class T, int kMost, bool kOverlap = true, class Body>
INLINE void each_piece(Index width, Body body) {
  Index c = 0;
  auto cover = [&](auto piece) LAMBDA {
    constexpr Index size = piece.count * piece.lanes, fewest = kOverlap ? size - piece.lanes + 1 : size;
    for (; width >= size && c + fewest <= width; c += size) piece.start = std::min(c, width - size), body(piece);
  };
  if constexpr (kMost >= 4) cover(Channels<T, kBytes, 4>{});
  if constexpr (kMost >= 2) cover(Channels<T, kBytes, 2>{});
  cover(Channels<T, kBytes, 1>{});
  if constexpr (kBytes > 16) cover(Channels<T, 16, 1>{});
  cover(Channels<T, sizeof(T), 1>{});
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

// The terms of one token's sum: the tokens at `token + sign · δ` that lie on the grid and in its document.
template <class T>
class Terms {
 public:
  struct Term {
    const T* line;  // the other token's
    Index row;      // of the offset's weights
  };

  Terms(const WindowCall& call, int sign) : c_(call), sign_(sign), taps_(call.offsets()), terms_(call.offsets()) {}

  const Term* begin() const { return terms_.data(); }
  const Term* end() const { return terms_.data() + term_count_; }

  // Takes the tokens in [low, high) alone. `line_of` gives a token's line.
  template <class Lines>
  INLINE void find(Index b, Index token, Index low, Index high, Lines line_of) {
    if (token < listed_from_ || token >= listed_to_) list_taps(token);
    const Index* const documents = c_.documents ? c_.documents + b * c_.tokens : nullptr;
    Term* term = terms_.data();
    for (const Tap *tap = taps_.data(), *end = tap + tap_count_; tap != end; ++tap) {
      const Index other = token + tap->shift;
      if (low <= other && other < high && (!documents || documents[other] == documents[token])) *term++ = {line_of(other), tap->row};
    }
    term_count_ = term - terms_.data();
  }

 private:
  struct Tap {
    Index shift, row;
  };

  // They also serve the tokens after it, up to the edge of the last axis.
  void list_taps(Index token) {
    listed_from_ = token, listed_to_ = token + 1, tap_count_ = 0;
    if (!c_.weight || token < c_.class_token) return;
    Index from[kAxes], stop[kAxes], rest = token - c_.class_token;  // the offsets that stay on the grid
    UNROLL for (int axis = kAxes - 1; axis >= 0; rest /= c_.grid[axis--]) {
      const Index before = rest % c_.grid[axis], after = c_.grid[axis] - 1 - before, most = std::max(c_.behind[axis], c_.ahead[axis]);
      from[axis] = -std::min(c_.ahead[axis], sign_ < 0 ? after : before);
      stop[axis] = 1 + std::min(c_.behind[axis], sign_ < 0 ? before : after);
      if (axis == kAxes - 1 && std::min(before, after) >= most) listed_to_ += after - most;
    }
    Tap* tap = taps_.data();
    const Index skipped = c_.skipped();
    for (Index d0 = from[0]; d0 < stop[0]; ++d0) {
      for (Index d1 = from[1]; d1 < stop[1]; ++d1) {
        const Index line = (d0 * c_.grid[1] + d1) * c_.grid[2];
        const Index centre = ((d0 + c_.ahead[0]) * c_.extent(1) + d1 + c_.ahead[1]) * c_.extent(2) + c_.ahead[2] - skipped;
        for (Index d2 = std::max(from[2], -centre); d2 < stop[2]; ++d2) *tap++ = {sign_ * (line + d2), centre + d2};
      }
    }
    tap_count_ = tap - taps_.data();
  }

  const WindowCall& c_;
  const int sign_;
  std::vector<Tap> taps_;
  std::vector<Term> terms_;
  Index tap_count_ = 0, term_count_ = 0, listed_from_ = 0, listed_to_ = 0;  // the last two: the tokens that have these taps
};

// The lines of at least the latest `count` tokens.
template <class T>
class Ring {
 public:
  Ring(Index count, Index width) : mask_(mask_for(count)), stride_((round_up(width, 16) / 16 | 1) * 16), lines_((mask_ + 1) * stride_) {}
  INLINE T* operator()(Index token) const { return lines_.get() + (token & mask_) * stride_; }

 private:
  static Index mask_for(Index count) { return count > 1 ? 2 * mask_for((count + 1) / 2) + 1 : 0; }

  const Index mask_, stride_;  // the stride keeps lines from competing for the same cache sets
  const Buffer<T> lines_;
};

// Works on a stretch of one sample's tokens at a time. Both directions gather, so no two stretches write the same place.
template <class T>
class WindowWorker {
 public:
  WindowWorker(const WindowCall& call, const T* rotations)
      : c_(call),
        rotations_(rotations),
        weight_(static_cast<const T*>(call.weight)),
        channels_(call.channels()),
        stride_(round_up(channels_, kLanes<T>)),
        behind_(call.span(call.behind)),
        ahead_(call.span(call.ahead)),
        inputs_(call, -1),
        grads_(call, 1),
        widened_(call.x.bfloat16 ? behind_ + ahead_ + (call.x_grad.data ? behind_ + kTile : 1) : 0, channels_),
        sums_grad_(call.x_grad.data ? behind_ + ahead_ + kTile : 0, channels_),
        spare_(3, channels_),
        weight_grad_(call.x_grad.data ? call.offsets() * stride_ : 0) {
    if (call.x_grad.data) clear(weight_grad_.get(), call.offsets() * stride_);
  }

  void forward(Index b, Index start, Index stop) {
    b_ = b, next_input_ = std::max<Index>(start - behind_, 0);
    for (Index i = start; i < stop; ++i) {
      find_inputs(i);
      for (Index part = 0; part < c_.parts; ++part) {
        const Index first = c_.start(part), width = c_.width(part);
        const T* gate = read(c_.gate, i - c_.first, width, 0);
        const T* base = gate ? read(c_.base, i - c_.first, width, 1) : input(i) + first;
        write(c_.out[part], i - c_.first, width, [&](T* out) LAMBDA {
          is_rotated(part) ? turned_sums(first, width, i, base, out) : gated_sums(first, width, base, gate, out);
        });
      }
    }
  }

  void backward(Index b, Index start, Index stop) {
    const Index low = c_.first, high = low + c_.count;
    b_ = b, next_input_ = std::max<Index>(start - behind_, 0);
    for (Index j = start, i = std::max(start - ahead_, low); j < stop;) {
      const Index end = std::min(j + kTile, stop);
      for (; i < std::min(end + behind_, high); ++i) c_.gate.data ? undo_gate(i, start <= i && i < stop) : undo_rope(i);
      for (; j < end; ++j) {
        if (weight_) widen_inputs(j + 1);
        grads_.find(b, j, low, high, [&](Index i) LAMBDA { return sums_grad_(i); });
        const T* own = low <= j && j < high && !c_.gate.data ? sums_grad_(j) : nullptr;
        write(c_.x_grad, j, channels_, [&](T* to) LAMBDA { gradients(input(j), own, to); });
      }
    }
  }

  void add_weight_grad(T* to) const {
    for (Index row = 0; row < c_.offsets(); ++row) {
      for (Index c = 0; c < channels_; ++c) to[row * channels_ + c] += weight_grad_.get()[row * stride_ + c];
    }
  }

 private:
  static constexpr bool kNarrows = std::is_same_v<T, float>;
  static constexpr Index kTile = 46;  // backward, the tokens whose sums' gradients are found in one go

  bool is_rotated(Index part) const { return c_.head_dim && part < kRotatedParts; }

  // A line where it lies, or widened into spare line `slot`. Null if the view is.
  INLINE const T* read(const View& view, Index token, Index width, int slot) const {
    if constexpr (kNarrows) {
      if (view.bfloat16) return view.pack(b_, 0, token, 1, width, spare_(slot)), spare_(slot);
    }
    return view.data ? view.line<T>(b_, 0, token) : nullptr;
  }

  template <class Fill>
  INLINE void write(const View& view, Index token, Index width, Fill fill) const {
    fill(view.bfloat16 ? spare_(2) : view.line<T>(b_, 0, token));
    if constexpr (kNarrows) {
      if (view.bfloat16) view.unpack(b_, 0, token, 1, width, spare_(2));
    }
  }

  INLINE const T* input(Index token) const { return c_.x.bfloat16 ? widened_(token) : c_.x.line<T>(b_, 0, token); }

  INLINE void widen_inputs([[maybe_unused]] Index stop) {
    if constexpr (kNarrows) {
      for (; c_.x.bfloat16 && next_input_ < stop; ++next_input_) c_.x.pack(b_, 0, next_input_, 1, channels_, widened_(next_input_));
    }
  }

  INLINE void find_inputs(Index i) {
    widen_inputs(std::min(i + ahead_ + 1, c_.tokens));
    inputs_.find(b_, i, 0, c_.tokens, [&](Index j) LAMBDA { return input(j); });
  }

  // Calls emit(piece, v, sum) for each vector of the channels from `first` on.
  template <class Emit>
  INLINE void sums(Index first, Index width, Emit emit) const {
    const auto begin = inputs_.begin(), end = inputs_.end();
    each_piece<T, 4>(width, [&, weight = weight_, channels = channels_](auto piece) LAMBDA {
      const decltype(piece) own = {first + piece.start};
      typename decltype(piece)::Vector sums[piece.count] = {};
      for (auto term = begin; term != end; ++term) {
        UNROLL for (int v = 0; v < piece.count; ++v) sums[v] += own.of(term->line)[v] * own.of(weight + term->row * channels)[v];
      }
      UNROLL for (int v = 0; v < piece.count; ++v) emit(piece, v, sums[v]);
    });
  }

  // out = base + gate ⊙ sums. Either may be null.
  NOINLINE void gated_sums(Index first, Index width, const T* base, const T* gate, T* out) const {
    sums(first, width, [=](auto piece, int v, auto sum) LAMBDA {
      if (gate) sum *= piece.of(gate)[v];
      piece.of(out)[v] = base ? sum + piece.of(base)[v] : sum;
    });
  }

  // out = RoPE(base + sums). With kBack there are no sums, and it turns back.
  template <bool kBack = false>
  NOINLINE void turned_sums(Index first, Index width, Index token, const T* base, T* out) const {
    const Index head_dim = c_.head_dim, half = head_dim / 2, channels = channels_;
    const auto begin = inputs_.begin(), end = kBack ? begin : inputs_.end();
    const T *const weight = weight_, *const cosines = rotations_ + token * head_dim;
    each_piece<T, 2>(half, [&](auto piece) LAMBDA {
      for (Index head = 0; head < width; head += head_dim) {
        const decltype(piece) low = {head + piece.start}, high = {low.start + half};
        typename decltype(piece)::Vector a[piece.count], b[piece.count];
        UNROLL for (int v = 0; v < piece.count; ++v) a[v] = low.of(base)[v], b[v] = high.of(base)[v];
        for (auto term = begin; term != end; ++term) {
          const T *x = term->line + first, *row = weight + term->row * channels + first;
          UNROLL for (int v = 0; v < piece.count; ++v) a[v] += low.of(x)[v] * low.of(row)[v], b[v] += high.of(x)[v] * high.of(row)[v];
        }
        UNROLL for (int v = 0; v < piece.count; ++v) {
          const auto cos = piece.of(cosines)[v], sin = kBack ? -piece.of(cosines + half)[v] : piece.of(cosines + half)[v];
          low.of(out)[v] = a[v] * cos - b[v] * sin, high.of(out)[v] = b[v] * cos + a[v] * sin;
        }
      }
    });
    for (Index last = head_dim - 1; head_dim % 2 && last < width; last += head_dim) {  // it has no partner
      T sum = base[last];
      for (auto term = begin; term != end; ++term) sum += term->line[first + last] * weight[term->row * channels + first + last];
      out[last] = sum;
    }
  }

  // From the gradient of token i's output to that of its sums.
  void undo_rope(Index i) const {
    for (Index part = 0; part < c_.parts; ++part) {
      const Index width = c_.width(part);
      const T* grad = read(c_.out[part], i - c_.first, width, 0);
      T* const to = sums_grad_(i) + c_.start(part);
      is_rotated(part) ? turned_sums<true>(0, width, i, grad, to) : void(std::copy_n(grad, width, to));
    }
  }

  // Likewise, and to that of its gate if the token is this stretch's own.
  void undo_gate(Index i, bool owned) {
    const T *grad = read(c_.out[0], i - c_.first, channels_, 0), *gate = read(c_.gate, i - c_.first, channels_, 1);
    T* const to = sums_grad_(i);
    if (!owned) return void(std::transform(grad, grad + channels_, gate, to, std::multiplies<T>()));
    find_inputs(i);
    write(c_.gate_grad, i - c_.first, channels_, [&](T* gate_grad) LAMBDA {
      sums(0, channels_, [=](auto piece, int v, auto sum) LAMBDA {
        piece.of(to)[v] = piece.of(grad)[v] * piece.of(gate)[v], piece.of(gate_grad)[v] = piece.of(grad)[v] * sum;
      });
    });
  }

  // One token's gradient, and its part of the weight's. `own` is what it gets as the base, or null.
  NOINLINE void gradients(const T* x, const T* own, T* x_grad) const {
    const auto begin = grads_.begin(), end = grads_.end();
    const T* const weight = weight_;
    T* const weight_grad = weight_grad_.get();
    each_piece<T, 4, false>(channels_, [&, channels = channels_, stride = stride_](auto piece) LAMBDA {
      typename decltype(piece)::Vector sums[piece.count] = {}, inputs[piece.count] = {};
      UNROLL for (int v = 0; v < piece.count; ++v) {
        if (own) sums[v] = piece.of(own)[v];
        if (weight) inputs[v] = piece.of(x)[v];
      }
      for (auto term = begin; term != end; ++term) {
        const T* row = weight + term->row * channels;
        UNROLL for (int v = 0; v < piece.count; ++v) {
          const auto grad = piece.of(term->line)[v];
          sums[v] += grad * piece.of(row)[v], piece.of(weight_grad + term->row * stride)[v] += grad * inputs[v];
        }
      }
      UNROLL for (int v = 0; v < piece.count; ++v) piece.of(x_grad)[v] = sums[v];
    });
  }

  const WindowCall& c_;
  const T *const rotations_, *const weight_;
  const Index channels_, stride_, behind_, ahead_;
  Terms<T> inputs_, grads_;
  const Ring<T> widened_, sums_grad_, spare_;
  const Buffer<T> weight_grad_;
  Index b_ = 0, next_input_ = 0;  // the first token that is not yet widened
};

template <class T>
void run_window(const WindowCall& c) {
  constexpr Index kChannelsWorthAThread = 1 << 14;
  const bool backward = c.x_grad.data;
  const Index first = backward ? 0 : c.first, count = backward ? c.tokens : c.count, lines = c.batch * count;
  const Index parts = std::clamp<Index>(lines * c.channels() / kChannelsWorthAThread, 1, c.threads);
  const std::vector<T> angles = rotations<T>(c);
  std::deque<WindowWorker<T>> workers;
  for (Index part = 0; part < parts; ++part) workers.emplace_back(c, angles.data());
  in_parallel(parts, [&](Index part) {
    const Index low = lines * part / parts, high = lines * (part + 1) / parts;
    for (Index b = low / count; b * count < high; ++b) {
      const Index start = first + std::max<Index>(low - b * count, 0), stop = first + std::min(high - b * count, count);
      backward ? workers[part].backward(b, start, stop) : workers[part].forward(b, start, stop);
    }
  });
  if (!c.weight_grad) return;
  clear(static_cast<T*>(c.weight_grad), c.offsets() * c.channels());
  for (const auto& worker : workers) worker.add_weight_grad(static_cast<T*>(c.weight_grad));
}
