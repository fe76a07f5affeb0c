// Shares a call's rows among threads, and walks its samples in blocks that stay in cache.
#pragma once

#include <deque>

#include "pairs.h"
#include "threads.h"
#include "worker.h"

// Consecutive runs for each thread, of about equal cost. A row is never split, so one thread owns its gradient.
inline std::vector<Index> partition(const Call& call) {
  constexpr double kRowCost = 24, kWorthAThread = 5e5;  // in lanes; in multiply-adds
  std::vector<double> cost(call.run_count + 1);
  auto starts_row = [&](Index i) { return i == 0 || call.runs[i].row != call.runs[i - 1].row; };
  for (Index i = 0; i < call.run_count; ++i) {
    cost[i + 1] = cost[i] + double(call.runs[i].length) * call.batch + (starts_row(i) ? kRowCost : 0);
  }
  const double total = cost.back();
  const Index parts = std::clamp<double>(total * call.width_in * call.width_out / kWorthAThread, 1, call.threads);
  std::vector<Index> cuts{0};
  for (Index i = 1; i < call.run_count && Index(cuts.size()) < parts; ++i) {
    if (starts_row(i) && cost[i] >= total * cuts.size() / parts) cuts.push_back(i);
  }
  cuts.push_back(call.run_count);
  return cuts;
}

template <class T>
void clear_unused_rows(const Call& call, const Side& side) {
  if (!side.table_grad) return;
  const Index size = call.width_in * call.width_out;
  prefer_huge_pages(side.table_grad, call.rows * size * sizeof(T));
  for (Index i = 0, next = 0; i <= call.run_count; ++i) {
    const Index row = i < call.run_count ? call.runs[i].row : call.rows;
    if (row > next) clear(static_cast<T*>(side.table_grad) + next * size, (row - next) * size);
    next = row + 1;
  }
}

template <class T>
void clear_unused_tokens(const Call& call, const Side& side, Index low, Index high) {
  if (side.sums && high - low < side.tokens) clear(static_cast<T*>(side.sums), call.batch * side.tokens * call.width(side));
}

// How many panels the runs [0, end) make. A row starts a new one, so the count does not depend on the threads.
template <class T>
Index count_panels(const Call& call, Index samples, Index end) {
  Index panels = 0, lanes = 0;
  for (Index i = 0; i < end; ++i) {
    lanes += call.runs[i].length * samples;
    if (i + 1 == end || call.runs[i + 1].row != call.runs[i].row) panels += round_up(std::exchange(lanes, 0), kPanel<T>);
  }
  return panels / kPanel<T>;
}

// Where a side keeps the projection of panel `index` of `total`, or null. If not all fit, those kept are evenly spread.
template <class T>
T* kept_place(const Call& call, const Side& side, Index index, Index total) {
  if (!side.kept) return nullptr;
  const Index room = std::min(call.kept_lanes / kPanel<T>, total), slot = index * room / total;
  return (index + 1) * room / total > slot ? static_cast<T*>(side.kept) + slot * kPanel<T> * call.width_out : nullptr;
}

// The runs [begin, end) of one block, whose first panel is number `index` of the call's `total`.
template <class T, class Kernel>
void run_panels(const Call& call, Worker<T>& w, const PairStaging<T>& pairs, const Block& block, Index begin, Index end,
                Index index, Index total) {
  PanelCutter<T> cutter(block, call.runs + begin, call.runs + end);
  Index lane = pairs.first_slot(begin) * block.samples;
  for (bool new_row = true; !cutter.done(); lane += w.panel.lanes, ++index) {
    cutter.cut(w.panel);
    w.queries.kept = kept_place<T>(call, call.queries, index, total);
    w.keys.kept = kept_place<T>(call, call.keys, index, total);
    for (SideWorker<T>* side : {&w.queries, &w.keys}) {
      if (new_row) side->table_grad.begin_row(w.panel.row, block.first_sample == 0);
      side->begin_panel(!(Kernel::kReadsKept && side->kept));
    }
    // The rest of a last vector is another panel's, so such a panel works on a copy.
    const bool copied = w.panel.lanes % kLanes<T>;
    w.pairs = copied ? w.pairs_copy.get() : pairs.lanes(0) + lane, w.pairs_stride = copied ? kPanel<T> : pairs.stride();
    for (Index h = 0; copied && call.pairs_in && h < call.heads; ++h) {
      std::copy_n(pairs.lanes(h) + lane, w.panel.lanes, w.pair_lanes(h, 0));
    }
    with_vectors<T>(w.panel.lanes, [&](auto vectors) { Kernel::template run<T, vectors()>(w); });
    for (Index h = 0; copied && call.pairs_out && h < call.heads; ++h) {
      std::copy_n(w.pair_lanes(h, 0), w.panel.lanes, pairs.lanes(h) + lane);
    }
    new_row = cutter.done() || w.panel.row_ahead != w.panel.row;
    for (SideWorker<T>* side : {&w.queries, &w.keys}) {
      side->end_panel();
      if (new_row) side->table_grad.end_row();
    }
  }
}

template <class T, class Kernel>
void run_call(const Call& call) {
  clear_unused_rows<T>(call, call.queries);
  clear_unused_rows<T>(call, call.keys);
  const Index pair_count = call.batch * call.heads * call.queries.tokens * call.keys.tokens;
  Index low[2] = {call.queries.tokens, call.keys.tokens}, high[2] = {0, 0};
  for (const Run* run = call.runs; run != call.runs + call.run_count; ++run) {
    for (auto [role, token] : {std::pair{kQueries, run->query}, std::pair{kKeys, run->key}}) {
      low[role] = std::min(low[role], token);
      high[role] = std::max(high[role], token + run->length);
    }
  }
  clear_unused_tokens<T>(call, call.queries, low[kQueries], high[kQueries]);
  clear_unused_tokens<T>(call, call.keys, low[kKeys], high[kKeys]);
  if (!call.run_count) return call.pairs_out ? clear(static_cast<T*>(call.pairs_out), pair_count) : void();

  // Narrow tables stay in cache, so small blocks keep the tokens there too. Wide ones are read again for each block.
  // The last block takes the remainder.
  const Index size = call.width_in * call.width_out <= 64 * 64 ? 16 : kMostSamples / 2;
  const Index blocks = std::max<Index>(call.batch / size, 1), last_size = call.batch - (blocks - 1) * size;

  const std::vector<Index> cuts = partition(call);
  const Index parts = cuts.size() - 1;
  Staging<T> queries(call, call.queries, low[kQueries], high[kQueries] - low[kQueries], last_size, parts);
  Staging<T> keys(call, call.keys, low[kKeys], high[kKeys] - low[kKeys], last_size, parts);
  const PairStaging<T> pairs(call, last_size, parts);
  std::deque<Worker<T>> workers;
  for (Index part = 0; part < parts; ++part) workers.emplace_back(call, queries, keys, part);

  const Index panels = count_panels<T>(call, size, call.run_count);  // in each block but the last
  const Index total = (blocks - 1) * panels + count_panels<T>(call, last_size, call.run_count);
  for (void* kept : {call.queries.kept, call.keys.kept}) {
    if (kept && call.pairs_out) prefer_huge_pages(kept, call.kept_lanes * call.width_out * sizeof(T));
  }

  for (Index index = 0; index < blocks; ++index) {
    const Block block{index * size, index + 1 < blocks ? size : last_size, {low[kQueries], low[kKeys]}};
    queries.begin(block), keys.begin(block);
    in_parallel(parts, [&](Index part) {
      queries.stage(part), keys.stage(part), pairs.stage(block, part);
      if (index == 0) pairs.clear_output(part);
    });
    in_parallel(parts, [&](Index part) {
      const TilesInUse tiles(uses_tiles(call));
      const Index first = index * panels + count_panels<T>(call, block.samples, cuts[part]);
      run_panels<T, Kernel>(call, workers[part], pairs, block, cuts[part], cuts[part + 1], first, total);
    });
    in_parallel(parts, [&](Index part) { queries.finish(part), keys.finish(part), pairs.finish(block, part); });
  }
}
