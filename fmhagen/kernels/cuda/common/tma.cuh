// Tiles of q, k, v and their kin, moved by the tensor memory accelerator (sm90 and later).
#pragma once

#include <cuda.h>

#include "common/sequence.h"
#include "common/workspace.h"
#include "cuda/common/barrier.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/swizzled_tile.cuh"

namespace fmhagen::cuda {

// A tensor's sizes. `longest` is the rows of a batch entry, or the most that a packed sequence has.
struct TensorExtent {
  int batch;
  int longest;
  int heads;
  int dim;
  const void* cu_seqlens = nullptr;
  int total = 0;

  int rows() const { return cu_seqlens ? total : longest; }
};

inline TensorExtent query_extent(const fmhagen_shape& shape, int dim) {
  return {shape.batch, shape.seqlen_q, shape.heads, dim, shape.cu_seqlens_q, shape.total_q};
}

inline TensorExtent key_extent(const fmhagen_shape& shape, int dim) {
  return {shape.batch, shape.seqlen_k, shape.heads_kv, dim, shape.cu_seqlens_k, shape.total_k};
}

// Where a tile starts, in a TileMap's coordinates.
struct TilePosition {
  int head;
  int row;
  int outer;  // the sequence, or the page

  // Row 0 of a sequence. A map has at least one row, so an empty sequence starts past them all.
  static FMHAGEN_DEVICE TilePosition of(int sequence, const Rows& rows, int head) {
    return {head, rows.length > 0 ? rows.start : greater(rows.start, 1), sequence};
  }

  FMHAGEN_DEVICE TilePosition below(int rows) const { return {head, row + rows, outer}; }
};

// Rows past the end of a sequence and columns past the head dim read as zero and are not written.
//
// That holds for packed sequences too: each has a copy of the map that ends where it does. One map
// with overlapping axes could do the same, but would reach outside the tensor, and TMA may fault on
// such a map even where no box does.
class TileMap {
 public:
  // A box is `box_rows` rows of a SwizzledTile. With `box_heads` above 1 these are the rows of that
  // many neighbouring heads, interleaved.
  Status encode(const fmhagen_tensor& tensor, const TensorExtent& extent, int box_rows,
                int box_heads = 1) {
    static const auto encoder =
        driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
    if (!encoder) return {Code::device_error, "the CUDA driver is too old for TMA"};
    extent_ = extent;
    // An empty tensor has no address, and nothing may be loaded from its map.
    void* base = tensor.data ? tensor.data : reinterpret_cast<void*>(kAnyAddress);
    const auto bytes = [](int64_t stride, int size) {
      return static_cast<cuuint64_t>(size > 1 ? stride * kElementBytes : kVectorBytes);
    };
    const int rows = greater(extent.rows(), 1);
    const int outer = packed() ? 1 : extent.batch;
    const cuuint64_t sizes[kRank] = {cuuint64_t(extent.dim), cuuint64_t(extent.heads),
                                     cuuint64_t(rows), cuuint64_t(outer)};
    const cuuint64_t strides[kRank - 1] = {bytes(tensor.head_stride, extent.heads),
                                           bytes(tensor.seq_stride, rows),
                                           bytes(tensor.batch_stride, outer)};
    const cuuint32_t box[kRank] = {kPanelColumns, cuuint32_t(box_heads),
                                   cuuint32_t(box_rows / box_heads), 1};
    const cuuint32_t steps[kRank] = {1, 1, 1, 1};
    const CUresult result =
        encoder(&map_, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, base, sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return require(result == CUDA_SUCCESS, "TMA cannot address a tensor with these strides");
  }

  // Reserves the copies of an encoded map. run_setup() writes them.
  void reserve_copies(Workspace& workspace) {
    if (packed()) copies_ = workspace.take<CUtensorMap>(extent_.batch);
  }

  FMHAGEN_INLINE bool packed() const { return extent_.cu_seqlens != nullptr; }

  FMHAGEN_DEVICE void write_copy(int sequence) const {
    const Rows rows = Rows::of(extent_.cu_seqlens, sequence, extent_.longest, extent_.total);
    copies_[sequence] = map_;
    asm volatile("tensormap.replace.tile.global_dim.global.b1024.b32 [%0], %1, %2;" ::"l"(
                     __cvta_generic_to_global(copies_ + sequence)),
                 "n"(kRowAxis), "r"(greater(rows.start + rows.length, 1))
                 : "memory");
    asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
  }

  // One thread of a block calls this before any moves a tile of the sequence.
  FMHAGEN_DEVICE void open(int sequence) const {
    if (!packed()) return;
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], %1;" ::"l"(copies_ + sequence),
                 "n"(sizeof(CUtensorMap))
                 : "memory");
  }

  // One box of one panel. `filled` must expect its bytes.
  FMHAGEN_DEVICE void load_box(uint32_t destination, TilePosition at, int column,
                               Barrier& filled) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(destination),
        "l"(map_for(at)), "r"(column), "r"(at.head), "r"(at.row), "r"(outer_of(at)),
        "r"(filled.address())
        : "memory");
  }

  // One box of every panel, from the tile's row `row` on. `filled` must expect their bytes.
  template <class Tile>
  FMHAGEN_DEVICE void load(Tile& tile, TilePosition at, Barrier& filled, int row = 0) const {
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += kPanelColumns) {
      load_box(tile.origin(row, column), at, column, filled);
    }
  }

  // Fills a ring's next buffer, as soon as that is free.
  template <class Tile, int Stages>
  FMHAGEN_DEVICE void load_next(Tile* tiles, Ring<Stages>& ring, uint32_t step,
                                TilePosition at) const {
    Barrier& filled = ring.acquire(step);
    filled.arrive_expecting(Tile::kBytes);
    load(tiles[ring.stage(step)], at, filled);
  }

  // Brings a tile into L2.
  template <class Tile>
  FMHAGEN_DEVICE void prefetch(TilePosition at) const {
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += kPanelColumns) {
      asm volatile(
          "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map_for(at)),
          "r"(column), "r"(at.head), "r"(at.row), "r"(outer_of(at)));
    }
  }

  // One box of every panel, from the tile's row `row` on. Follow with commit_stores().
  template <class Tile>
  FMHAGEN_DEVICE void store(const Tile& tile, int row, TilePosition at) const {
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += kPanelColumns) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::
              "l"(map_for(at)),
          "r"(column), "r"(at.head), "r"(at.row), "r"(outer_of(at)), "r"(tile.origin(row, column))
          : "memory");
    }
  }

 private:
  static constexpr int kRank = 4;  // column, head, row, outer
  static constexpr int kRowAxis = 2;
  static constexpr uintptr_t kAnyAddress = 4096;

  FMHAGEN_DEVICE const CUtensorMap* map_for(TilePosition at) const {
    return packed() ? copies_ + at.outer : &map_;
  }
  FMHAGEN_DEVICE int outer_of(TilePosition at) const { return packed() ? 0 : at.outer; }

  CUtensorMap map_;
  TensorExtent extent_ = {};
  CUtensorMap* copies_ = nullptr;
};

FMHAGEN_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but this thread's last `Pending` commits have left shared memory.
template <int Pending = 0>
FMHAGEN_DEVICE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Returns once this thread's commits have reached global memory.
FMHAGEN_DEVICE void wait_stores_done() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Plain runs of bytes: addresses and `bytes` are multiples of 16.
FMHAGEN_DEVICE void load_bytes(void* shared, const void* global, int bytes, Barrier& filled) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(filled.address())
      : "memory");
}

FMHAGEN_DEVICE void store_bytes(void* global, const void* shared, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

FMHAGEN_DEVICE void add_floats(float* global, const void* shared, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

}  // namespace fmhagen::cuda
