// The device's half of split-KV scheduling; split_plan.cuh explains the terms. Every thread block
// counts the steps from the current lengths and finds its own share. That is quicker than launching
// a planning kernel, and stays right when a CUDA graph is replayed with other lengths.
#pragma once

#include "common/cache.h"
#include "common/sequence.h"
#include "common/window.h"
#include "cuda/common/split_plan.cuh"
#include "cuda/common/warp.cuh"

namespace fmhagen::cuda {

// One of the rows that a sequence has for a KV head.
struct QueryRow {
  int query;
  int head;

  static FMHAGEN_DEVICE QueryRow of(const SplitPlan& plan, int head_kv, int row) {
    return {plan.group.quotient(row), head_kv * plan.group.value() + plan.group.remainder(row)};
  }

  template <class T>
  FMHAGEN_DEVICE T* in(const fmhagen_tensor& tensor, const Rows& queries) const {
    return queries.in<T>(tensor, head) + query * tensor.seq_stride;
  }

  FMHAGEN_DEVICE float* lse(const SplitPlan& plan, const Rows& queries) const {
    return static_cast<float*>(plan.args.lse) + lse_offset(plan.args.shape, queries, head) + query;
  }
};

// A thread block's place among those of a call. The last worker starts first, because a sequence's
// last queries see the most keys, and because its share is the longest.
struct SplitBlock {
  int worker;
  int head_kv;
  int tile;

  static FMHAGEN_DEVICE SplitBlock of(const SplitPlan& plan) {
    const int head = plan.tiles.quotient(blockIdx.x);
    return {plan.workers.value() - 1 - plan.heads_kv.quotient(head), plan.heads_kv.remainder(head),
            plan.tiles.remainder(blockIdx.x)};
  }
};

struct SplitSequence {
  Rows queries;
  CachedSequence cache;
  Window window;
  int rows;
  Range steps;     // never empty, because rows without a key must be written too
  int chunk_cost;  // in steps, with the cost of starting it
  int cost;        // of all its chunks

  static FMHAGEN_DEVICE SplitSequence of(const SplitPlan& plan, int index) {
    const fmhagen_fwd_splitkv_args& args = plan.args;
    const Rows queries = query_rows(args.shape, index);
    const CachedSequence cache = CachedSequence::of(args.shape, args.cache, index, args.appended);
    const Window window = Window::make(queries.length, cache.used.size(), args.scores);
    const int rows = queries.length * plan.group.value();
    Range steps = plan.step_keys.blocks(window.keys_of({0, queries.length}));
    if (steps.empty()) steps = {0, 1};
    const int chunk_cost = plan.entry_steps + steps.size();
    const bool is_taken = plan.own_rows.begin <= rows && rows < plan.own_rows.end;
    const int chunks = is_taken ? plan.chunk_rows.ceil_quotient(rows) : 0;
    return {queries, cache, window, rows, steps, chunk_cost, chunks * chunk_cost};
  }

  // CachedSequence::slot, without its division.
  FMHAGEN_DEVICE Slot slot(const SplitPlan& plan, int key) const {
    const int position = cache.used.begin + key;
    if (!cache.pages) return {cache.entry, position};
    return {cache.pages[plan.page_size.quotient(position)], plan.page_size.remainder(position)};
  }
};

// A chunk's rows against one run of keys.
struct Split {
  static constexpr int kWhole = -1;

  int index;  // of the sequence in the batch
  SplitSequence sequence;
  int first_row;
  Range key_range;  // may reach past the last key
  int slot;         // for its partial result, or kWhole

  // The rows of `count` tiles from `tile` on.
  FMHAGEN_DEVICE Range rows(const SplitPlan& plan, int tile, int count = 1) const {
    const int begin = first_row + tile * plan.tile_rows;
    return {begin, lesser(begin + count * plan.tile_rows, sequence.rows)};
  }

  // The keys that any of these rows sees; {0, 0} if there is none.
  FMHAGEN_DEVICE Range keys(const SplitPlan& plan, Range rows) const {
    const Range seen = sequence.window.keys_of(plan.group.blocks(rows));
    const Range keys = {greater(seen.begin, key_range.begin), lesser(seen.end, key_range.end)};
    return rows.empty() || keys.empty() ? Range{0, 0} : keys;
  }

  template <class T>
  FMHAGEN_DEVICE T* whole_out(const SplitPlan& plan, int head_kv, int row) const {
    return QueryRow::of(plan, head_kv, row).in<T>(plan.args.out, sequence.queries);
  }

  FMHAGEN_DEVICE float* partial_out(const SplitPlan& plan, int head_kv, int row) const {
    return plan.partials.out +
           plan.partial_row(slot, head_kv, row - first_row) * plan.args.shape.hdim_v;
  }

  FMHAGEN_DEVICE float* lse(const SplitPlan& plan, int head_kv, int row) const {
    return slot == kWhole ? QueryRow::of(plan, head_kv, row).lse(plan, sequence.queries)
                          : plan.partials.lse + plan.partial_row(slot, head_kv, row - first_row);
  }
};

// Lives in shared memory.
template <int Threads>
class SplitSchedule {
 public:
  // Every thread of the block calls this first.
  FMHAGEN_DEVICE void find_share(const SplitPlan& plan) {
    const int batch = plan.args.shape.batch;
    const int run = ceil_div(batch, Threads);
    const int first = lesser<int>(threadIdx.x * run, batch);
    int cost = 0;
#pragma unroll 1
    for (int i = first; i < lesser(first + run, batch); ++i)
      cost += SplitSequence::of(plan, i).cost;
    const auto [before, total_steps] = sum_costs(cost);

    const int worker = SplitBlock::of(plan).worker;
    const Shares shares = plan.shares(total_steps);
    const Range share = shares.of(worker);
    if (before <= share.begin && share.begin < before + cost) {
      sequence_ = first;
      sequence_start_ = before;
    }
    if (threadIdx.x == 0) {
      shares_ = shares;
      share_ = share;
    }
    if (keeps_records(plan)) {
      if (plan.fixed && worker == 0) *plan.partials.shares = total_steps;
      if (!plan.fixed) plan.partials.records[worker] = {};
    }
    __syncthreads();
  }

  // Gives every thread that calls it the same splits in the same order.
  template <class Visit>
  FMHAGEN_DEVICE void for_each_split(const SplitPlan& plan, Visit visit) const {
    int at = warp_uniform(share_.begin);
    if (at >= share_.end) return;
    int index = warp_uniform(sequence_);
    int start = warp_uniform(sequence_start_);
#pragma unroll 1
    while (at < share_.end) {
      const SplitSequence sequence = SplitSequence::of(plan, index);
      if (at >= start + sequence.cost) {
        start += sequence.cost;
        ++index;
        continue;
      }
      const int chunk = at - start < sequence.chunk_cost ? 0 : (at - start) / sequence.chunk_cost;
      const int chunk_end = start + (chunk + 1) * sequence.chunk_cost;
      const int chunk_begin = chunk_end - sequence.steps.size();
      const int begin = greater(at, chunk_begin);
      at = lesser(chunk_end, plan.fixed ? begin + 1 : share_.end);
      if (at <= begin) break;

      const int share_index = plan.fixed ? begin : SplitBlock::of(plan).worker;
      const int first_row = chunk * plan.chunk_rows.value();
      const bool starts = begin == chunk_begin;
      const bool whole = starts && at == chunk_end;
      if (keeps_records(plan)) {
        const int last_share = plan.fixed ? chunk_end - 1 : shares_.owner(chunk_end - 1);
        plan.partials.records[share_index] = {index, first_row,
                                              starts && !whole ? last_share - share_index + 1 : 0};
      }
      const auto key = [&](int step) {
        return (step - chunk_begin + sequence.steps.begin) * plan.step_keys.value();
      };
      visit(Split{index,
                  sequence,
                  first_row,
                  {key(begin), key(at)},
                  whole ? Split::kWhole : plan.slot(share_index, starts)});
    }
  }

 private:
  static constexpr int kWarps = Threads / kWarpSize;

  struct Sums {
    int before;  // over the threads before this one
    int all;
  };

  FMHAGEN_DEVICE Sums sum_costs(int cost) {
    int running = cost;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int lower = __shfl_up_sync(kWholeWarp, running, distance);
      if (lane_index() >= distance) running += lower;
    }
    const int warp = warp_index();
    if (lane_index() == kWarpSize - 1) warp_costs_[warp] = running;
    __syncthreads();
    Sums sums = {running - cost, 0};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      sums.before += other < warp ? warp_costs_[other] : 0;
      sums.all += warp_costs_[other];
    }
    return sums;
  }

  // One thread of each worker writes the records for the combine kernel.
  static FMHAGEN_DEVICE bool keeps_records(const SplitPlan& plan) {
    const SplitBlock block = SplitBlock::of(plan);
    return plan.partials.records && threadIdx.x == 0 && block.head_kv == 0 && block.tile == 0;
  }

  int warp_costs_[kWarps];
  Shares shares_;
  Range share_;
  int sequence_;  // at or before the share's first
  int sequence_start_;
};

}  // namespace fmhagen::cuda
