// The arguments of every kernel.
#pragma once

#include "simd.h"

// Stands for the pairs (query + t, key + t), t < length, which all use one row.
struct Run {
  Index row, query, key, length;
};

// The queries or the keys. Any pointer may be null, where a kernel has no such operand.
struct Side {
  SHARED(
    Index tokens;
    const void* x;      // (batch, tokens, width): width_in with a table, else width_out
    const void* table;  // (rows, width_in, width_out)
    void* sums;         // like x. All of it is written.
    void* table_grad;   // like table. All of it is written.
    void* kept;         // kept_lanes × width_out numbers: projections that the scores' forward pass leaves for backward
  )
};

// How the tables' products may be taken: in the operands' own type, or rounded to bfloat16 for AVX-512 or for AMX.
enum Products { kExact, kByDots, kByTiles };

struct Call {
  SHARED(
    Index batch, heads, rows, width_in, width_out, threads, run_count, kept_lanes;
    Index products;   // kExact, or what `bfloat16_products` gave
    const Run* runs;  // sorted by row
    Side queries, keys;
    const void* pairs_in;  // (batch, heads, queries, keys)
    void* pairs_out;       // likewise. All of it is written.
  )

  Index width(const Side& side) const { return side.table ? width_in : width_out; }

  bool valid() const {
    if (batch < 1 || heads < 1 || width_in < 1 || width_out < 1 || width_out % heads || threads < 1) return false;
    for (Index i = 0; i < run_count; ++i) {
      const Run& run = runs[i];
      if (run.row < (i ? runs[i - 1].row : 0) || run.row >= rows || run.length < 1) return false;
      if (run.query < 0 || run.query > queries.tokens - run.length) return false;
      if (run.key < 0 || run.key > keys.tokens - run.length) return false;
    }
    return true;
  }
};
