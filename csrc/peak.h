// The processor's peak rate: multiply-adds that wait neither for memory nor for each other.
#pragma once

#include "threads.h"

// Runs `rounds` rounds on each thread, and returns the FLOPs done.
inline double run_multiply_adds(Index rounds, Index threads) {
  constexpr int kSums = kVectors * kColumns;
  in_parallel(threads, [=](Index) {
    volatile float opaque = 0.5f;  // keeps the compiler from folding the loop away
    const Vec<float> half = Vec<float>{} + opaque;
    Vec<float> sums[kSums];
    UNROLL for (int i = 0; i < kSums; ++i) sums[i] = half * float(i);
    for (Index round = 0; round < rounds; ++round) {
      UNROLL for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * half + half;
    }
    UNROLL for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
    UNROLL for (int lane = 0; lane < kLanes<float>; ++lane) opaque = sums[0][lane];
  });
  return 2. * kSums * kLanes<float> * rounds * threads;
}
