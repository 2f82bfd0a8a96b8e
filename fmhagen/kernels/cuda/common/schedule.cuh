// The tile scheduler of the persistent kernels.
//
// Tiles are numbered in the order in which they should start, and blocks take numbers from an
// atomic counter. No tile is set aside for a block, so a block that another stream keeps from
// starting holds nothing up. Under a mask the order is longest tile first, in sections of heads
// that fit in L2.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/tile_grid.cuh"

namespace fmhagen::cuda {

// One tile of one head. `rank` orders a head's tiles: a kernel gives rank 0 to the one that a
// causal mask makes longest.
struct Job {
  int sequence;
  int head;
  int rank;
  int ranks;       // tiles in this sequence
  int first_slot;  // numbers this sequence's tiles among those of all sequences
};

class Schedule {
 public:
  static constexpr int64_t kUsableL2Bytes = 12 << 20;

  static constexpr int kNoTicket = -1;

  Schedule() = default;

  static Schedule of_queries(const fmhagen_shape& shape, int heads, int tile_rows) {
    return {shape.cu_seqlens_q, shape.batch, shape.seqlen_q, shape.total_q, heads, tile_rows};
  }

  static Schedule of_keys(const fmhagen_shape& shape, int heads, int tile_rows) {
    return {shape.cu_seqlens_k, shape.batch, shape.seqlen_k, shape.total_k, heads, tile_rows};
  }

  // With spare ones, where sequences are packed.
  int64_t tiles() const {
    return heads_ * (cu_seqlens_ ? int64_t{total_ / tile_rows_} + batch_
                                 : int64_t{batch_} * ceil_div(longest_, tile_rows_));
  }

  // `shared_bytes` is what all tiles of one head read.
  Status plan(const fmhagen_scores& scores, bool has_block_lists, int64_t shared_bytes,
              const DeviceScope& device) {
    FMHAGEN_TRY(require(tiles() <= kMostTiles, "the call has more than 2^29 tiles"));
    tickets_ = static_cast<int>(tiles());
    blocks_ = lesser(tickets_, device.multiprocessors());
    const bool masked = has_block_lists || scores.window_left >= 0 || scores.window_right >= 0;
    equal_tiles_ = !masked && !cu_seqlens_;
    if (!masked) return {};
    section_heads_ = static_cast<int>(greater<int64_t>(kUsableL2Bytes / (shared_bytes + 1), 1));
    const int ranks = ceil_div(greater(longest_, 1), tile_rows_);
    last_section_heads_ = greater(section_heads_, ceil_div(kLastWaves * blocks_, ranks));
    return {};
  }

  int blocks() const { return blocks_; }
  FMHAGEN_INLINE bool needs_counter() const { return tickets_ > blocks_; }
  void use_counter(int* zeroed) { counter_ = zeroed; }
  FMHAGEN_INLINE int tile_rows() const { return tile_rows_; }
  FMHAGEN_INLINE int heads() const { return heads_; }
  FMHAGEN_INLINE int tickets() const { return tickets_; }
  // Numbers the heads of all sequences.
  FMHAGEN_INLINE int flat_head(const Job& job) const { return job.sequence * heads_ + job.head; }

  // The block's next job; false when none is left. `reserved` is the block's own, and starts as
  // kNoTicket. Where tiles are equal, taking one early costs no balance and hides the atomic.
  FMHAGEN_DEVICE bool next(int& reserved, Job& job) const {
    int ticket;
    do {
      if (!needs_counter()) {
        ticket = reserved == kNoTicket ? blockIdx.x : tickets_;
        reserved = tickets_;
      } else {
        ticket = reserved == kNoTicket ? atomicAdd(counter_, 1) : reserved;
        // The first tiles go to different blocks.
        reserved = equal_tiles_ && ticket >= blocks_ ? atomicAdd(counter_, 1) : kNoTicket;
      }
      if (ticket >= tickets_) return false;
    } while (!find(ticket, job));
    return true;
  }

  // Finds the tile that has this number; false for a spare number.
  FMHAGEN_DEVICE bool find(int ticket, Job& job) const {
    int sequence = 0;
    int first_slot = 0;
    if (cu_seqlens_) {
      const int slot = ticket / heads_;
      for (int end = batch_; end - sequence > 1;) {
        const int middle = (sequence + end) / 2;
        (first_packed_slot(middle) <= slot ? sequence : end) = middle;
      }
      first_slot = first_packed_slot(sequence);
      ticket -= first_slot * heads_;
    }
    const int ranks = ceil_div(rows_of(sequence).length, tile_rows_);
    return find_among_heads({sequence, 0, 0, ranks, first_slot},
                            cu_seqlens_ ? heads_ : batch_ * heads_,
                            !cu_seqlens_ || sequence == batch_ - 1, ticket, job);
  }

  // For a kernel that orders the sequences itself, and has `slots` tiles for each head in all.
  FMHAGEN_DEVICE bool find_in_sequence(int sequence, int first_slot, int slots, int ticket,
                                       Job& job) const {
    const int ranks = ceil_div(rows_of(sequence).length, tile_rows_);
    return find_among_heads({sequence, 0, 0, ranks, first_slot}, heads_,
                            first_slot + ranks >= slots, ticket - first_slot * heads_, job);
  }

 private:
  static constexpr int kLastWaves = 2;  // of tiles, in the last section
  static constexpr int64_t kMostTiles = 1 << 29;

  Schedule(const void* cu_seqlens, int batch, int longest, int total, int heads, int tile_rows)
      : cu_seqlens_(cu_seqlens),
        batch_(batch),
        longest_(longest),
        total_(total),
        heads_(heads),
        tile_rows_(tile_rows) {}

  FMHAGEN_DEVICE Rows rows_of(int sequence) const {
    return Rows::of(cu_seqlens_, sequence, longest_, total_);
  }

  FMHAGEN_DEVICE int first_packed_slot(int sequence) const {
    return first_packed_tile(rows_of(sequence).start, sequence, tile_rows_);
  }

  // `first` is the first tile of `all_heads` heads, which have equally many. Within a section
  // tiles go out by rank, which leaves the short ones to even out the end.
  FMHAGEN_DEVICE bool find_among_heads(Job first, int all_heads, bool ends_call, int ticket,
                                       Job& job) const {
    const int ranks = first.ranks;
    if (ticket < 0 || ticket >= all_heads * ranks) return false;
    // Sections are counted back from the last, which is wide enough to even out the end. The first
    // is the short one, since at the end it would start its costly tiles too late.
    const int last_section = all_heads - (ends_call ? last_section_heads_ : section_heads_);
    const int back = ceil_div(greater(last_section - ticket / ranks, 0), section_heads_);
    const int begin = last_section - back * section_heads_;
    const int first_head = greater(begin, 0);
    const int width = (back == 0 ? all_heads : begin + section_heads_) - first_head;
    const int place = ticket - first_head * ranks;
    const int head = first_head + place % width;  // counts on through the batch
    job = {first.sequence + head / heads_, head % heads_, place / width, ranks,
           first.first_slot + head / heads_ * ranks};
    return true;
  }

  const void* cu_seqlens_;
  int batch_;
  int longest_;
  int total_;
  int heads_;
  int tile_rows_;
  bool equal_tiles_ = false;
  int section_heads_ = 1;
  int last_section_heads_ = 1;
  int tickets_ = 0;
  int blocks_ = 0;
  int* counter_ = nullptr;
};

}  // namespace fmhagen::cuda
