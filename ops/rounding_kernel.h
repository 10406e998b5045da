// Rounds a tensor, in place or into another of its layout. Included once for each instruction set, after round_vectors.h.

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
    round_run<Stochastic>(plan.gathered ? buffer : from, plan.gathered ? buffer : to, size, plan.counters, start,
                          grid, lanes);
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
