// Rounds a tensor in place. Included once for each instruction set, after round_vectors.h.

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
};

template <bool Stochastic>
IPU_INLINE void round_run(float* data, int size, const RoundingPlan& plan, Counters start, LaneTally& lanes) {
  constexpr int kVectors = 4;
  int i = 0;
  for (; i + kVectors * kLanes <= size; i += kVectors * kLanes) {
    Bits values[kVectors];
    IPU_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(data + i + v * kLanes);
    round_vectors<Stochastic, kVectors>(values, data + i, {plan.counters, i, start}, lanes);
  }
  for (; i + kLanes <= size; i += kLanes) {
    const Bits value = load(data + i);
    round_vectors<Stochastic, 1>(&value, data + i, {plan.counters, i, start}, lanes);
  }
  if (i < size) {
    float padded[kLanes] = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      if (i + lane < size) padded[lane] = data[i + lane];
    }
    const Bits value = load(padded);
    round_vectors<Stochastic, 1>(&value, padded, {plan.counters, i, start}, lanes);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (i + lane < size) data[i + lane] = padded[lane];
    }
  }
}

template <bool Stochastic>
void round_tiles(const RoundingJob& job, int64_t task, IpuTally& tally) {
  const RoundingPlan& plan = *job.plan;
  const int64_t first = task * job.tiles_per_task;
  const int64_t end = least(first + job.tiles_per_task, plan.tile_count);
  LaneTally lanes = {job.counted, job.nan_on_overflow, {}, {}, {}, {}};
  TileCursor tile(plan, first);
  float buffer[kTileSize];
  for (int64_t t = first; t < end; ++t, tile.advance()) {
    Counters start = {};
    if (Stochastic) start = first_counters(job.keys[tile.key], job.site) + advance_by(tile.logical);
    float* data = job.data + tile.memory;
    const int size = tile.size();
    if (plan.gathered) {
      for (int i = 0; i < size; ++i) buffer[i] = data[plan.offsets[i]];
    }
    round_run<Stochastic>(plan.gathered ? buffer : data, size, plan, start, lanes);
    if (plan.gathered) {
      for (int i = 0; i < size; ++i) data[plan.offsets[i]] = buffer[i];
    }
  }
  if (!job.counted) return;
  tally.saturated += sum_lanes(lanes.saturated);
  tally.flushed += sum_lanes(lanes.flushed);
  tally.large += sum_lanes(lanes.large);
  tally.nan += sum_lanes(lanes.nan);
}

void rounding_task(const void* context, int64_t task, IpuTally& tally) {
  const RoundingJob& job = *static_cast<const RoundingJob*>(context);
  job.keys ? round_tiles<true>(job, task, tally) : round_tiles<false>(job, task, tally);
}
