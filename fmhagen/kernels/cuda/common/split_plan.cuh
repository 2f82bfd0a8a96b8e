// The host's half of split-KV scheduling: what can be settled without knowing the lengths.
//
// This is stream-K applied to Flash-Decoding. The work of the whole batch is counted in steps, and
// each worker takes a share of consecutive steps, whichever sequences they belong to.
//
//   row     one query of one of a KV head's query heads
//   chunk   up to 8 neighbouring tiles of one sequence's rows
//   step    one chunk against one block of keys, or against `split_size` keys
//   worker  a thread block for each KV head and each tile of a chunk. They take the same steps, so
//           what lies together in the cache is read together
//   split   the steps of one chunk that one worker takes
//
// A chunk with several splits leaves partial results in the workspace, for split_combine.cuh.
#pragma once

#include "common/workspace.h"
#include "cuda/common/as_splitkv.cuh"
#include "cuda/common/call_parts.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/launch.cuh"

namespace fmhagen::cuda {

// What a kernel tells the planner about itself.
struct SplitKernelTraits {
  int tile_rows;
  int block_keys;
  int entry_steps;      // the cost of starting and finishing a split, in key blocks
  int resident_blocks;  // per multiprocessor
};

// Tells the combine kernel of a chunk that has several splits. Each share has one record, for the
// chunk that starts in the share and does not end there.
struct alignas(16) SplitRecord {
  int sequence;
  int first_row;
  int splits;  // 0 if there is no such chunk
};

// Normalised outputs and their LSE, as (slot, KV head, row of the chunk).
struct Partials {
  float* out;
  float* lse;
  SplitRecord* records;  // null if no chunk can have several splits
  int* shares;           // with fixed splits, how many records were written
  int slot_rows;
  int most_shares;
};

// How the steps are divided: past the idle workers, worker w begins at w * length + growth * w * w.
struct Shares {
  int total_steps;
  int workers;
  int idle_workers;
  int length;
  float growth;

  FMHAGEN_INLINE int begin(int worker) const {
    if (worker == workers) return total_steps;
    const int w = greater(worker - idle_workers, 0);
    return lesser(w * length + static_cast<int>(growth * w * w), total_steps);
  }

  FMHAGEN_INLINE Range of(int worker) const { return {begin(worker), begin(worker + 1)}; }

  // The worker that takes a step.
  FMHAGEN_INLINE int owner(int step) const {
    if (growth == 0.0f) return idle_workers + step / length;
    Range among = {0, workers};
    while (among.size() > 1) {
      const int middle = (among.begin + among.end) / 2;
      among = begin(middle) <= step ? Range{middle, among.end} : Range{among.begin, middle};
    }
    return among.begin;
  }
};

struct SplitPlan {
  fmhagen_fwd_splitkv_args args;
  Range own_rows;  // it takes the sequences that have so many
  Divisor heads_kv;
  Divisor group;  // query heads of a KV head
  Divisor page_size;
  int tile_rows;
  Divisor tiles;  // of a chunk
  Divisor chunk_rows;
  Divisor step_keys;
  int entry_steps;
  // Whether each step is a split, and counts as a share of its own in the records. Otherwise splits
  // end where the workers' shares do, which depends on the whole batch.
  bool fixed;
  Divisor workers;
  Divisor even_workers;  // those that work if shares are equal: all, or the first of two waves
  Divisor chunks;        // of the whole batch; fewer if sequences are packed
  int likely_splits;     // of a chunk, were all lengths equal; 1 with fixed splits
  Partials partials;

  int64_t blocks() const { return workers.value() * worker_blocks(); }

  // Long shares taper over two waves, from the first worker to start to the last. A worker that has
  // to wait for a multiprocessor, because another stream holds some, then delays the call little.
  FMHAGEN_INLINE Shares shares(int total_steps) const {
    const int all = workers.value(), idle = all - even_workers.value();
    const int length = even_share(total_steps);
    if (idle == 0 || length < kLongShare) return {total_steps, all, idle, length, 0.0f};
    const int shortest = greater(length / kTaperRatio, least_share());
    const float growth = static_cast<float>(total_steps - all * shortest) / (all * all);
    return {total_steps, all, 0, shortest, growth};
  }

  // A worker's share can end one chunk and start another, which takes two slots.
  FMHAGEN_INLINE int slot(int share_index, bool starts_chunk) const {
    return fixed ? share_index : 2 * share_index + starts_chunk;
  }

  FMHAGEN_INLINE int64_t partial_row(int slot, int head_kv, int chunk_row) const {
    return (int64_t{slot} * heads_kv.value() + head_kv) * partials.slot_rows + chunk_row;
  }

  Status make(const fmhagen_fwd_splitkv_args& call, Range taken, const SplitKernelTraits& kernel,
              int multiprocessors) {
    args = call;
    own_rows = taken;
    const fmhagen_shape& shape = args.shape;
    heads_kv = Divisor(shape.heads_kv);
    group = Divisor(shape.heads / shape.heads_kv);
    page_size = Divisor(greater(args.cache.page_size, 1));
    const int64_t longest = int64_t{shape.seqlen_q} * group.value();
    const int64_t rows = greater<int64_t>(lesser<int64_t>(longest, own_rows.end - 1), 1);
    FMHAGEN_TRY(require(rows <= kMostRows / shape.batch,
                        "a KV head has more than 2^27 query rows in this batch"));
    choose_tiles(static_cast<int>(rows), kernel.tile_rows);
    const int resident_blocks = multiprocessors * kernel.resident_blocks;
    // Where each sequence keeps the device busy by itself, as in a prefill, nothing is split.
    const bool fills_device =
        !shape.cu_seqlens_q &&
        chunks.value() / shape.batch * worker_blocks() >= kFillingWaves * resident_blocks;
    choose_steps(kernel, fills_device);
    FMHAGEN_TRY(require(most_steps() <= kMostSteps, "the call has more than 2^30 splits"));
    choose_workers(kernel, resident_blocks, fills_device);

    partials = {};
    if (step_keys.value() >= capacity() || (!fixed && workers.value() == 1))
      return Workspace(args.workspace).status();
    return take_partials(lesser(static_cast<int>(rows), chunk_rows.value()));
  }

 private:
  static constexpr int kMostSteps = 1 << 30;
  static constexpr int kMostRows = 1 << 27;
  static constexpr int kMostTiles = 8;
  static constexpr int kLeastSteps = 2;   // fewer would not pay for the combine
  static constexpr int kIdleRatio = 24;   // at most one worker in this many idles
  static constexpr int kLongShare = 32;   // steps; in a shorter one a second start would show
  static constexpr int kTaperRatio = 16;  // of an even share to the shortest
  static constexpr int kWaves = 4;
  static constexpr int kFillingWaves = 3;

  int capacity() const { return greater(args.shape.seqlen_k, 1); }
  int64_t worker_blocks() const { return int64_t{heads_kv.value()} * tiles.value(); }
  int64_t most_steps() const {
    return int64_t{chunks.value()} * (entry_steps + step_keys.ceil_quotient(capacity()));
  }
  FMHAGEN_INLINE int least_share() const { return fixed ? 1 : entry_steps + kLeastSteps; }

  FMHAGEN_INLINE int even_share(int total_steps) const {
    const int even = greater(even_workers.ceil_quotient(total_steps), least_share());
    // Where all chunks seem equally long, a few idle workers cost less than splitting every chunk.
    const int whole_chunks =
        chunks.quotient(total_steps) * even_workers.ceil_quotient(chunks.value());
    return chunks.remainder(total_steps) == 0 && even <= whole_chunks &&
                   whole_chunks - even <= even / kIdleRatio
               ? whole_chunks
               : even;
  }

  // Packed sequences differ in their number of tiles, so their chunks are single tiles: otherwise
  // some of a worker's blocks would idle.
  void choose_tiles(int rows, int rows_of_tile) {
    tile_rows = rows_of_tile;
    const int needed = ceil_div(rows, tile_rows);
    tiles = Divisor(args.shape.cu_seqlens_q ? 1 : ceil_div(needed, ceil_div(needed, kMostTiles)));
    chunk_rows = Divisor(tiles.value() * tile_rows);
    chunks = Divisor(args.shape.batch * chunk_rows.ceil_quotient(rows));
  }

  void choose_steps(const SplitKernelTraits& kernel, bool fills_device) {
    int keys = 0;
    if (args.split_size > 0) {
      keys = lesser(args.split_size, capacity());
    } else if (args.num_splits > 0) {
      keys = ceil_div(capacity(), lesser(args.num_splits, capacity()));
    } else if (fills_device ||
               capacity() <= (kernel.entry_steps + kLeastSteps) * kernel.block_keys) {
      keys = capacity();
    }
    fixed = keys > 0;
    step_keys = Divisor(fixed ? round_up(keys, kernel.block_keys) : kernel.block_keys);
    entry_steps = fixed ? 0 : kernel.entry_steps;
    while (!fixed && most_steps() > kMostSteps) step_keys = Divisor(2 * step_keys.value());
  }

  // One wave of workers is enough if all steps cost the same and a worker has few blocks. Otherwise
  // there are several waves, which the hardware's block scheduler balances.
  void choose_workers(const SplitKernelTraits& kernel, int resident_blocks, bool fills_device) {
    const bool uneven = fixed || chunks.value() > args.shape.batch;
    const int waves = uneven || worker_blocks() * kWaves > resident_blocks ? kWaves : 1;
    const int64_t most = ceil_div<int64_t>(most_steps(), least_share());
    even_workers =
        fills_device ? chunks
                     : Divisor(clamp<int64_t>(waves * resident_blocks / worker_blocks(), 1, most));
    // Starting a share costs little only while another block keeps the multiprocessor busy.
    const bool may_taper = waves == 1 && !fills_device && kernel.resident_blocks > 1 &&
                           most_steps() >= int64_t{kLongShare} * even_workers.value();
    workers = may_taper ? Divisor(2 * even_workers.value()) : even_workers;
    likely_splits = fixed ? 1 : chunks.ceil_quotient(even_workers.value());
  }

  Status take_partials(int slot_rows) {
    partials.slot_rows = slot_rows;
    partials.most_shares = fixed ? static_cast<int>(most_steps()) : workers.value();
    const int64_t rows = partial_row(slot(partials.most_shares, false), 0, 0);
    Workspace workspace(args.workspace);
    partials.out = workspace.take<float>(rows * args.shape.hdim_v);
    partials.lse = workspace.take<float>(rows);
    partials.records = workspace.take<SplitRecord>(partials.most_shares);
    partials.shares = workspace.take<int>(1);
    return workspace.status();
  }
};

// The instance that merges a plan's partial results.
using Combine = Status (*)(const SplitPlan&);

}  // namespace fmhagen::cuda
