// FlashAttention-3's ping-pong scheduling: warpgroups issue their products in a fixed order, so
// that one's softmax runs under another's products. Each waits on a named barrier for the one
// before it.
#pragma once

#include "cuda/sm90/wgmma.cuh"

namespace fmhagen::cuda::sm90 {

// Every group takes the same number of turns. The last group, which sees the most keys, goes
// first.
template <int Groups>
class PingPong {
  static constexpr bool kOrdered = Groups < 4;  // four spread out by themselves

 public:
  FMHAGEN_DEVICE explicit PingPong(int group) : group_(group) {
    if (kOrdered && group == 0) barrier(Groups - 1).arrive();
  }

  template <class Start>
  FMHAGEN_DEVICE void take_turn(Start start) const {
    if (kOrdered) barrier(group_).sync();
    start();
    if (kOrdered) barrier((group_ + Groups - 1) % Groups).arrive();
  }

  FMHAGEN_DEVICE void skip_turn() const {
    take_turn([] {});
  }

 private:
  static FMHAGEN_DEVICE NamedBarrier barrier(int group) { return {1 + group, 2 * kGroupThreads}; }

  int group_;
};

}  // namespace fmhagen::cuda::sm90
