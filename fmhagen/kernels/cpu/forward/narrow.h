// The two forward products for a few query rows, where reading the cache sets the speed. A task has
// one query block, which covers several KV heads. Keys and values are read in place. The end of each
// product prefetches the start of the next: this block's values, or the next block's keys.
#pragma once

#include "cpu/forward/row_reader.h"
#include "cpu/forward/streams.h"

namespace fmhagen::cpu {

class NarrowKernel {
 public:
  static int row_multiple(int64_t rows) { return narrow_row_multiple(rows); }

  NarrowKernel(const Problem& problem, RowReader& reader, int /* query_blocks */)
      : problem_(problem),
        reader_(reader),
        products_(problem.primitives.narrow),
        streams_(problem),
        dim_(problem.shape.hdim),
        dim_v_(problem.shape.hdim_v),
        queries_(kBlockQueries, dim_),
        outputs_(kBlockQueries, dim_v_),
        spare_(kBlockQueries, dim_v_) {}

  int per_word() const { return 1; }

  void start(int, const QueryBlock& block, RowList queries) {
    queries.count = block.count;
    products_.pack_queries(queries, queries_);
    zero(outputs_.data(), block.count * dim_v_);
  }

  void next_keys(Range /* keys */, Range next) {
    next_ = next;
    if (!reader_.in_place()) reader_.queue(next);
  }

  void scores(int, const QueryBlock& block, Range keys, Tile tile) {
    const Tokens tokens = locate(block, Operand::keys, keys, keys);
    const bool in_streams = streams_.cover(keys.size());
    const Tile as_read = in_streams ? streams_.tile_like(tile) : tile;
    products_.scores(tokens, queries_, reader_.scale(), as_read);
    if (in_streams) Streams::to_key_order(as_read, tile);
  }

  void add_values(int, const QueryBlock& block, Range keys, Tile weights,
                  const float* rescale) {
    const Tokens tokens = locate(block, Operand::values, keys, next_);
    const bool in_streams = streams_.cover(keys.size());
    const Tile as_read = in_streams ? streams_.tile_like(weights) : weights;
    if (in_streams) Streams::to_reading_order(weights, as_read);
    products_.values(tokens, as_read, rescale, spare_, outputs_);
  }

  Matrix output_rows(int, const QueryBlock&) { return outputs_; }

 private:
  // `next` are the keys of the product that follows, which reads the other operand.
  Tokens locate(const QueryBlock& block, Operand operand, Range keys, Range next) {
    const bool of_keys = operand == Operand::keys;
    list_rows(operand, keys, keys.size(), address_);
    const int steps_end = round_up(keys.size(), kNarrowStep);
    for (int i = keys.size(); i < steps_end + kNarrowAhead; ++i) address_[i] = address_[i - 1];
    if (reader_.in_place()) {
      list_rows(of_keys ? Operand::values : Operand::keys, next, lesser(next.size(), kNarrowAhead),
                address_ + steps_end);
    }
    const int64_t head_stride = (of_keys ? problem_.k : problem_.v).head_stride;
    for (int row = 0; row < block.count; ++row) {
      head_offset_[row] = row / block.per_head * head_stride;
    }
    const RowList rows = {address_, keys.size(), of_keys ? dim_ : dim_v_};
    return {rows, block.count, block.per_head, head_offset_};
  }

  // Writes the addresses of the first `count` rows that are read of `keys`.
  void list_rows(Operand operand, Range keys, int count, const void** address) {
    if (!streams_.cover(keys.size())) {
      return reader_.locate(operand, {keys.begin, keys.begin + count}, address);
    }
    const void* by_key[kBlockKeys];
    reader_.locate(operand, keys, by_key);
    for (int turn = 0; turn < count; ++turn) address[turn] = by_key[Streams::key_at(turn)];
  }

  const Problem& problem_;
  RowReader& reader_;
  const NarrowProducts& products_;
  Streams streams_;
  int dim_;
  int dim_v_;
  Scratch queries_;
  Scratch outputs_;
  Scratch spare_;
  Range next_ = {};
  const void* address_[kBlockKeys + kNarrowAhead];
  int64_t head_offset_[kBlockQueries];
};

}  // namespace fmhagen::cpu
