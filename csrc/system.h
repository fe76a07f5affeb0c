// Memory, and the processor's modes. What one system lacks is left out there.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif
#if defined(__SSE__)
#include <xmmintrin.h>
#endif

#include "simd.h"

// Touching a fresh table gradient 4 KiB at a time costs as much as computing it at a small batch.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr Index huge = Index{2} << 20;
  const Index address = reinterpret_cast<std::intptr_t>(data);
  const Index start = round_up(address, huge), stop = (address + bytes) / huge * huge;
  if (stop > start) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}

template <class T> INLINE void clear(T* data, Index count) { std::memset(data, 0, count * sizeof(T)); }

// Uninitialised memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index count) : data_(static_cast<T*>(operator new(count * sizeof(T), std::align_val_t{64}))) {
    prefer_huge_pages(data_.get(), count * sizeof(T));
  }
  T* get() const { return data_.get(); }

 private:
  struct Free {
    void operator()(T* data) const { operator delete(data, std::align_val_t{64}); }
  };
  std::unique_ptr<T, Free> data_;
};

// Softmax weights can be subnormal, and some x86 cores take a hundred times longer over those.
constexpr unsigned kFlushBits = 0x8040;
struct FlushSubnormals {
#if defined(__SSE__)
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | kFlushBits); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};
