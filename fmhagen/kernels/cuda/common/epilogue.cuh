// Writes a warp's 16 finished rows with stmatrix and TMA (sm90 and later).
#pragma once

#include "cuda/common/tma.cuh"

namespace fmhagen::cuda {

// The map's box is 16 rows high. The warp waits only until its last copy has left the tile.
template <class T, int Columns, class Tile>
FMHAGEN_DEVICE void store_through_tile(const Fragment<Columns>& values, Tile& tile, int row,
                                       const TileMap& map, TilePosition at) {
  PackedFragment<Columns> rounded;
  rounded.template pack<T>(values);
  if (elect_one()) wait_stores_read();
  __syncwarp();
  tile.store(rounded, row);
  fence_async_proxy();
  __syncwarp();
  if (elect_one()) {
    map.store(tile, row, at);
    commit_stores();
  }
  __syncwarp();
}

}  // namespace fmhagen::cuda
