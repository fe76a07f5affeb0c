// Kernels that go through a matrix row by row, with the channels in the lanes.
#pragma once

#include "threads.h"

// The lanes of one vector that lie inside a row.
template <bool kWhole>
struct Lanes {
  Index first;
  int count;

  template <class T>
  INLINE Vec<float> get(const T* row, float outside = 0) const {
    if constexpr (kWhole) return load(row + first);
    Vec<float> value = Vec<float>{} + outside;
    for (int i = 0; i < count; ++i) value[i] = row[first + i];
    return value;
  }
  template <class T>
  INLINE void put(T* row, Vec<float> value) const {
    if constexpr (kWhole) return store(row + first, value);
    for (int i = 0; i < count; ++i) row[first + i] = value[i];
  }
};

template <class Visit>
INLINE void along(Index width, Visit visit) {
  constexpr int L = kLanes<float>;
  Index first = 0;
  for (; first + L <= width; first += L) visit(Lanes<true>{first, L});
  if (first < width) visit(Lanes<false>{first, int(width - first)});
}

// Calls task(part, first, last) on even shares of `count`.
template <class Task>
void in_shares(Index count, Index parts, Task task) {
  in_parallel(parts, [&](Index part) { task(part, count * part / parts, count * (part + 1) / parts); });
}
