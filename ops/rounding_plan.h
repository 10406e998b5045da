// How to walk a strided tensor in memory order while knowing each element's logical index.
//
// The innermost dimensions form a tile, whose counters are tabulated once. The kernel then sees only flat
// runs of memory, so channels-last and transposed tensors cost the same as contiguous ones.
#pragma once

#include "random_stream.h"

constexpr int kTileSize = 1024;  // its table stays in the first-level cache
constexpr int kShortestRun = 32;  // shorter runs of memory are gathered into a buffer
constexpr int kMaxLoops = 64;  // dimensions of size 1 are dropped, so no tensor can have more

struct Loop {
  int64_t count, memory_step, logical_step, key_step;
};

struct RoundingPlan {
  CounterTable<kTileSize> counters;  // first, so that it shares the alignment of the buffer
  int64_t element_count, tile_count;
  // loops[0] steps through the dimension that was cut into tiles; its last tile may be short.
  int tile_size, last_tile_size, loop_count;
  bool gathered;
  Loop loops[kMaxLoops];
  int64_t offsets[kTileSize];
};

// Lists the dimensions innermost first, merging those that are adjacent in memory and in logical order.
inline int list_dimensions(Loop* dims, int rank, const int64_t* shape, const int64_t* strides, bool keyed) {
  int count = 0;
  int64_t logical_step = 1;
  for (int d = rank - 1; d >= 0; logical_step *= shape[d--]) {
    if (shape[d] == 1) continue;
    const bool selects_key = keyed && d == 0;
    Loop* inner = count ? &dims[count - 1] : nullptr;
    if (inner && !selects_key && strides[d] == inner->memory_step * inner->count) {
      inner->count *= shape[d];
    } else {
      dims[count++] = {shape[d], strides[d], selects_key ? 0 : logical_step, selects_key};
    }
  }
  for (int i = 1; i < count; ++i) {
    const Loop moved = dims[i];
    int j = i;
    for (; j > 0 && dims[j - 1].memory_step > moved.memory_step; --j) dims[j] = dims[j - 1];
    dims[j] = moved;
  }
  return count;
}

// Repeats the tile `count` times along a dimension.
inline void extend_tile(RoundingPlan& plan, const Loop& dim, int64_t count) {
  const int size = plan.tile_size;
  for (int i = size; i < size * count; ++i) {
    plan.counters.set(i, plan.counters.get(i - size) + advance_by(dim.logical_step));
    plan.offsets[i] = plan.offsets[i - size] + dim.memory_step;
  }
  plan.tile_size = plan.last_tile_size = int(size * count);
}

inline void plan_rounding(RoundingPlan& plan, int rank, const int64_t* shape, const int64_t* strides,
                          bool keyed) {
  Loop dims[kMaxLoops];
  const int dim_count = list_dimensions(dims, rank, shape, strides, keyed);

  int run_dims = 0;
  int64_t run = 1;
  while (run_dims < dim_count && dims[run_dims].memory_step == run && !dims[run_dims].key_step) {
    run *= dims[run_dims++].count;
  }

  plan = RoundingPlan{};
  plan.gathered = run < kShortestRun && run_dims < dim_count;
  plan.element_count = plan.tile_size = plan.last_tile_size = plan.loop_count = 1;
  plan.loops[0] = {1, 0, 0, 0};
  bool tile_is_full = false;
  for (int d = 0; d < dim_count; ++d) {
    const Loop& dim = dims[d];
    plan.element_count *= dim.count;
    const int inner = plan.tile_size;
    if (tile_is_full || (plan.gathered ? dim.key_step != 0 : d >= run_dims)) {
      plan.loops[plan.loop_count++] = dim;
    } else if (inner * dim.count <= kTileSize) {
      extend_tile(plan, dim, dim.count);
    } else {
      int64_t block = kTileSize / inner;
      if (block > 16) block -= block % 16;  // whole vectors
      extend_tile(plan, dim, block);
      const int64_t blocks = (dim.count + block - 1) / block;
      plan.loops[0] = {blocks, block * dim.memory_step, block * dim.logical_step, 0};
      plan.last_tile_size = int(inner * (dim.count - (blocks - 1) * block));
      tile_is_full = true;
    }
  }
  plan.tile_count = 1;
  for (int i = 0; i < plan.loop_count; ++i) plan.tile_count *= plan.loops[i].count;
}

// An odometer over a plan's tiles.
struct TileCursor {
  const RoundingPlan& plan;
  int64_t memory = 0, logical = 0, key = 0;
  int64_t digits[kMaxLoops];

  TileCursor(const RoundingPlan& plan, int64_t tile) : plan(plan) {
    for (int i = 0; i < plan.loop_count; ++i) {
      digits[i] = 0;
      if (!tile) continue;
      move(i, tile % plan.loops[i].count);
      tile /= plan.loops[i].count;
    }
  }

  int size() const { return digits[0] + 1 == plan.loops[0].count ? plan.last_tile_size : plan.tile_size; }

  void advance() {
    for (int i = 0; i < plan.loop_count; ++i) {
      if (digits[i] + 1 < plan.loops[i].count) return move(i, 1);
      if (digits[i]) move(i, -digits[i]);
    }
  }

  void move(int i, int64_t steps) {
    digits[i] += steps;
    memory += steps * plan.loops[i].memory_step;
    logical += steps * plan.loops[i].logical_step;
    key += steps * plan.loops[i].key_step;
  }
};
