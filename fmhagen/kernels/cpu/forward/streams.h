// The order in which decoding reads a block of keys. A core reaches its memory bandwidth only with
// several sequential streams in separate memory pages, since the hardware prefetcher follows one
// stream in each. So a block is cut into kStreams runs, and the products take a key from each in
// turn: 0, 16, 32, 48, 1, 17, and so on. Their tile has its rows in that order too, while masks and
// the softmax need them in the order of the keys.
#pragma once

#include "cpu/problem.h"
#include "cpu/scratch.h"

namespace fmhagen::cpu {

class Streams {
 public:
  explicit Streams(const Problem& problem)
      : is_enabled_(problem.reads_keys_in_place() && spans_pages(problem, problem.k) &&
                    spans_pages(problem, problem.v)),
        tile_(is_enabled_ ? kBlockKeys : 0, kBlockQueries) {}

  // Whether a block of so many keys is read in streams. Otherwise it is read from first to last.
  bool cover(int keys) const { return is_enabled_ && keys == kBlockKeys; }

  static int key_at(int turn) { return turn % kStreams * kStreamKeys + turn / kStreams; }

  // Scratch of the same shape, for rows in the order of reading.
  Tile tile_like(Tile tile) const { return {tile_.data(), tile.keys, tile.width}; }

  static void to_key_order(Tile from, Tile to) {
    for (int turn = 0; turn < kBlockKeys; ++turn) copy_row(from, turn, to, key_at(turn));
  }

  static void to_reading_order(Tile from, Tile to) {
    for (int turn = 0; turn < kBlockKeys; ++turn) copy_row(from, key_at(turn), to, turn);
  }

 private:
  static constexpr int kStreams = 4;
  static constexpr int kStreamKeys = kBlockKeys / kStreams;
  static constexpr int kMemoryPageBytes = 4096;

  // Streams that share a page are slower than one.
  static bool spans_pages(const Problem& problem, const fmhagen_tensor& cache) {
    return kStreamKeys * cache.seq_stride * problem.key_element_bytes() > kMemoryPageBytes;
  }

  // A line at a time, so that the copy is inlined.
  static void copy_row(Tile from, int from_row, Tile to, int to_row) {
    for (int j = 0; j < from.width; j += kLineFloats) {
      memcpy(to.data + to_row * to.width + j, from.data + from_row * from.width + j, kLineBytes);
    }
  }

  bool is_enabled_;
  Scratch tile_;
};

}  // namespace fmhagen::cpu
