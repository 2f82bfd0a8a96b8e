// Fills the forward kernel's stages from a KV cache.
//
// A block of keys comes by TMA, one box for each page or part of one. TMA cannot leave out the
// unused slots of a block at a sequence's edge, and a weight of 0 does not cancel a NaN. So those
// blocks are gathered row by row with cp.async, as are all where pages do not hold whole boxes. A
// warp waits for what it gathers, and therefore several warps take the stages in turn.
//
// FP8 blocks that enter a 16-bit product land in the warp's own staging buffer, from which it
// widens them into the stage. Values that enter an FP8 product land in the stage, and are
// transposed there.
#pragma once

#include "cuda/common/async_copy.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/fp8_tile.cuh"
#include "cuda/common/sequence_order.cuh"
#include "cuda/sm90/fp8_transpose.cuh"
#include "cuda/sm90/fwd_shared.cuh"

namespace fmhagen::cuda::sm90 {

template <class Config>
struct PromptParams {
  FwdParams<Config> fwd;  // its k and v are the caches, and its schedule is in `order`
  SequenceOrder order;
  fmhagen_cache cache;
  Divisor page_size;
  int box_rows;  // a power of two; 0 if every block is gathered
};

template <class Config>
struct PromptShared {
  // With more loading warps than stages, one could mistake a stage's last release for its next.
  static constexpr int kLoaders = lesser(kGroupWarps - 1, Config::kStages);

  static constexpr bool kWidensKeys = Config::kHasFp8Keys && !Config::kIsFp8;
  static constexpr bool kWidensValues = Config::kHasFp8Keys && !Config::kHasFp8Weights;
  static constexpr int kCacheColumnValues = Config::kHasFp8Keys ? 2 : 1;

  template <int Dim>
  using CacheTile = SwizzledTile<Config::kBlockKeys, Dim / kCacheColumnValues>;

  struct Staging {
    Either<kWidensValues, CacheTile<Config::kHeadDimV>, Nothing> v[kLoaders];
    Either<kWidensKeys, CacheTile<Config::kHeadDim>, Nothing> k[kLoaders];
    Barrier landed[kLoaders];
  };

  FwdShared<Config> fwd;
  Either<Config::kHasFp8Keys, Staging, Nothing> staging;

  FMHAGEN_DEVICE void init() {
    if constexpr (Config::kHasFp8Keys) {
      for (Barrier& barrier : staging.landed) barrier.init(1);
    }
    fwd.init(kLoaders * kWarpSize, Config::kHasFp8Keys ? kWarpSize : 1);
  }
};

template <class Config>
class PromptLoader {
 public:
  FMHAGEN_DEVICE PromptLoader(const PromptParams<Config>& params, PromptShared<Config>& shared,
                              int loader)
      : params_(params), shared_(shared.fwd), staging_(shared.staging), loader_(loader) {}

  // A tile is held until the next one's first stage, which has its last values.
  FMHAGEN_DEVICE void run() {
    Block previous = {};
#pragma unroll 1
    for (uint32_t tile_count = 0;; ++tile_count) {
      shared_.tile_ring.wait(tile_count);
      const int slot = shared_.tile_ring.stage(tile_count);
      const Range steps = warp_uniform(shared_.tiles[slot].steps);
      const bool is_done = warp_uniform(shared_.tiles[slot].sequence) < 0;
      const int last = greater(steps.size(), 1) - 1;
#pragma unroll 1
      for (int left = last; left >= 0; --left, ++step_) {
        const Block current = {slot, steps.empty() ? kNoBlock : steps.begin + left};
        if (step_ % kWarps == loader_) {
          load_stage(current, previous);
          if (left == lesser(int{FwdShared<Config>::kLeadSteps}, last) && elect_one())
            shared_.next_tile_wanted.arrive();
        }
        if (left == last && tile_count > 0) shared_.tile_ring.release(tile_count - 1);
        previous = current;
        __syncwarp();  // keeps the loop's state in uniform registers
      }
      if (is_done) return;
    }
  }

 private:
  static constexpr int kWarps = PromptShared<Config>::kLoaders;
  static constexpr bool kWidensKeys = PromptShared<Config>::kWidensKeys;
  static constexpr bool kWidensValues = PromptShared<Config>::kWidensValues;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr int kNoBlock = -1;
  static constexpr int kGathered = -1;

  struct Block {
    int tile_slot = 0;
    int index = kNoBlock;
  };

  FMHAGEN_DEVICE void load_stage(Block keys, Block values) {
    const FwdParams<Config>& fwd = params_.fwd;
    // The page numbers arrive while the stage is awaited.
    const Slot key_box = own_box(keys), value_box = own_box(values);
    __syncwarp();
    const auto load_values = [&](auto& tile, Barrier& barrier) {
      return load(tile, values, value_box, fwd.v, fwd.args.v, fwd.args.shape.hdim_v, barrier);
    };
    const auto load_keys = [&](auto& tile, Barrier& barrier) {
      return load(tile, keys, key_box, fwd.k, fwd.args.k, fwd.args.shape.hdim, barrier);
    };
    if constexpr (kWidensValues) {
      int bytes = load_values(staging_.v[loader_], landed());
      if constexpr (kWidensKeys) bytes += load_keys(staging_.k[loader_], landed());
      arrive(landed(), bytes);
    }
    Barrier& filled = shared_.stage_ring.acquire(step_);
    auto& stage = shared_.stages[shared_.stage_ring.stage(step_)];
    if constexpr (Config::kHasFp8Weights) arrive(landed(), load_values(stage.previous_v, landed()));
    int bytes = 0;
    if constexpr (!kWidensKeys) bytes += load_keys(stage.k, filled);
    if constexpr (!Config::kHasFp8Keys) bytes += load_values(stage.previous_v, filled);
    const bool has_gathered = is_gathered(key_box) || is_gathered(value_box);
    if (has_gathered) {
      commit_copies();
      wait_for_copies();
      __syncwarp();
    }
    if constexpr (Config::kHasFp8Keys) {
      landed().wait(step_ / kWarps % 2);
      convert(stage, keys, values);
      fence_async_proxy();
      // The lanes have written the stage themselves, so each of them says so.
      filled.arrive_expecting(lane_index() == 0 ? bytes : 0);
    } else {
      if (has_gathered) fence_async_proxy();
      arrive(filled, bytes);
    }
  }

  FMHAGEN_DEVICE Barrier& landed() const { return staging_.landed[loader_]; }

  FMHAGEN_DEVICE void convert(typename FwdShared<Config>::Stage& stage, Block keys, Block values) {
    using T = typename FwdShared<Config>::ValueElement;
    if constexpr (kWidensKeys) {
      if (keys.index != kNoBlock) widen_as_warp<T>(staging_.k[loader_], stage.k);
    }
    if (values.index == kNoBlock) return;
    if constexpr (kWidensValues) {
      widen_as_warp<T>(staging_.v[loader_], stage.previous_v);
    } else {
      transpose_panels(stage.previous_v);
    }
  }

  static FMHAGEN_DEVICE void arrive(Barrier& barrier, int bytes) {
    __syncwarp();
    if (elect_one()) barrier.arrive_expecting(bytes);
    __syncwarp();
  }

  // Returns the bytes that TMA will bring.
  template <class Tile>
  FMHAGEN_DEVICE int load(Tile& tile, Block block, Slot box, const TileMap& map,
                          const fmhagen_tensor& tensor, int dim, Barrier& filled) const {
    if (block.index == kNoBlock) return 0;
    const QueryTile& owner = shared_.tiles[block.tile_slot];
    if (is_gathered(box)) {
      gather_tile_as_warp(
          tile, dim / PromptShared<Config>::kCacheColumnValues, [&](int row) -> const uint16_t* {
            const int key = block.index * kBlockKeys + row;
            const Range used = used_keys(owner);
            if (key < used.begin || key >= used.end) return nullptr;
            const Slot slot = readable(slot_of(owner, key));
            return static_cast<const uint16_t*>(tensor.data) + slot.offset(tensor, owner.head_kv);
          });
      return 0;
    }
    const int row = lane_index() * params_.box_rows;
    if (row < kBlockKeys) {
      map.load(tile, {owner.head_kv, box.row, readable(box).page}, filled, row);
    }
    __syncwarp();
    return Tile::kBytes;
  }

  static FMHAGEN_DEVICE bool is_gathered(Slot box) {
    return __any_sync(kWholeWarp, box.row == kGathered);
  }

  // Lane i takes box i. Either every lane's row is kGathered, or none's.
  FMHAGEN_DEVICE Slot own_box(Block block) const {
    if (block.index == kNoBlock) return {};
    const QueryTile& owner = shared_.tiles[block.tile_slot];
    const Range used = used_keys(owner);
    const int first = block.index * kBlockKeys;
    const bool is_aligned =
        !params_.cache.block_table || (owner.keys.start & (params_.box_rows - 1)) == 0;
    if (!params_.box_rows || !is_aligned || first < used.begin || first + kBlockKeys > used.end) {
      return {0, kGathered};
    }
    return slot_of(owner, first + lane_index() * params_.box_rows % kBlockKeys);
  }

  // Keys that no query of the sequence sees may have been given up.
  static FMHAGEN_DEVICE Range used_keys(const QueryTile& tile) {
    return tile.window.keys_of({0, tile.window.queries});
  }

  FMHAGEN_DEVICE Slot slot_of(const QueryTile& tile, int key) const {
    const int position = tile.keys.start + key;
    const int32_t* table = static_cast<const int32_t*>(params_.cache.block_table);
    if (!table) return {tile.keys.batch, position};
    return {table[tile.sequence * params_.cache.block_table_stride +
                  params_.page_size.quotient(position)],
            params_.page_size.remainder(position)};
  }

  FMHAGEN_DEVICE Slot readable(Slot slot) const { return slot.within(params_.cache.pages); }

  const PromptParams<Config>& params_;
  FwdShared<Config>& shared_;
  decltype(PromptShared<Config>::staging)& staging_;
  const int loader_;
  uint32_t step_ = 0;
};

}  // namespace fmhagen::cuda::sm90
