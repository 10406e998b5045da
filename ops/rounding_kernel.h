// Rounds a tensor, in place or into another of its layout. Included once for each instruction set, after round_vectors.h.

// Comparisons give -1 in a true lane, so subtracting them counts.
struct LaneTally {
  bool wanted, nan_on_overflow;
  Ints saturated, flushed, large, nan;

  IPU_INLINE void note_flushed(int, Ints is_flushed) { flushed -= is_flushed; }
  IPU_INLINE void note_large(int, Ints is_saturated, Ints is_large, Ints is_nan) {
    saturated -= is_saturated;
    large -= is_large;
    nan -= is_nan;
  }
  IPU_INLINE void add_to(IpuTally& tally) const {
    tally.saturated += sum_lanes(saturated);
    tally.flushed += sum_lanes(flushed);
    tally.large += sum_lanes(large);
    tally.nan += sum_lanes(nan);
  }
};

template <bool Stochastic>
IPU_INLINE void round_run(const float* from, float* to, int size, const RoundingPlan& plan, Counters start,
                          const IpuGrid& grid, LaneTally& lanes) {
  constexpr int kVectors = 4;
  int i = 0;
  for (; i + kVectors * kLanes <= size; i += kVectors * kLanes) {
    Bits values[kVectors];
    IPU_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(from + i + v * kLanes);
    round_vectors<Stochastic, kVectors>(values, to + i, {plan.counters, i, start}, grid, lanes);
  }
  for (; i < size; i += kLanes) {
    const int count = int(least(size - i, kLanes));
    const Bits random = random_bits({plan.counters, i, start}, 0);
    store_first(to + i, round_any<Stochastic, true, true>(load_first(from + i, count), random, grid, lanes, 0), count);
  }
}

template <bool Stochastic>
void round_tiles(const RoundingJob& job, int64_t task, IpuTally& tally) {
  const RoundingPlan& plan = *job.plan;
  const IpuGrid grid = *job.grid;  // a copy, which no store can change
  const int64_t first = task * job.tiles_per_task;
  const int64_t end = least(first + job.tiles_per_task, plan.tile_count);
  LaneTally lanes = {job.counted, job.nan_on_overflow, {}, {}, {}, {}};
  TileCursor tile(plan, first);
  float buffer[kTileSize];
  for (int64_t t = first; t < end; ++t, tile.advance()) {
    Counters start = {};
    if (Stochastic) start = first_counters(job.keys[tile.key], job.site) + advance_by(tile.logical);
    const float* from = job.from + tile.memory;
    float* to = job.to + tile.memory;
    const int size = tile.size();
    if (plan.gathered) {
      for (int i = 0; i < size; ++i) buffer[i] = from[plan.offsets[i]];
    }
    round_run<Stochastic>(plan.gathered ? buffer : from, plan.gathered ? buffer : to, size, plan, start, grid, lanes);
    if (plan.gathered) {
      for (int i = 0; i < size; ++i) to[plan.offsets[i]] = buffer[i];
    }
  }
  if (job.counted) lanes.add_to(tally);
}

void rounding_task(const void* context, int64_t task, IpuTally& tally) {
  const RoundingJob& job = *static_cast<const RoundingJob*>(context);
  job.keys ? round_tiles<true>(job, task, tally) : round_tiles<false>(job, task, tally);
}
