// Rounds vectors of float32 to the values of a narrower format, which an IpuGrid describes.
//
// It is included once for each instruction set, after kLanes, the vector types Floats, Ints and Bits, any(),
// load_first() and store_first(). No step depends on whether float32 denormals are flushed.

// Bit patterns of float32 magnitudes, which order as integers do.
constexpr int32_t kInfinity = 0x7F800000;
constexpr int32_t kQuietNan = 0x7FC00000;
constexpr uint32_t kMagnitude = 0x7FFFFFFF;

IPU_INLINE Bits load(const void* from) {
  Bits value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

IPU_INLINE void store(void* to, Bits value) { __builtin_memcpy(to, &value, sizeof value); }

IPU_INLINE int64_t sum_lanes(Ints values) {
  int64_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += values[lane];
  return total;
}

IPU_INLINE Bits random_bits(Stream stream, int vector) {
  const Bits odd = load(stream.odd + vector * kLanes) + stream.start.odd;
  const Bits other = load(stream.other + vector * kLanes) + stream.start.other;
  return (other ^ (odd >> 16)) * odd;
}

// Right for zero and for normal values: a carry out of the dropped bits steps to the next value.
template <bool Stochastic>
IPU_INLINE Bits round_normal(Bits value, Bits random, int dropped_bits) {
  const uint32_t dropped = (1u << dropped_bits) - 1;
  const Bits nudge = Stochastic ? (random >> ((32 - dropped_bits) & 31)) & dropped
                                : ((value >> dropped_bits) & (dropped & 1)) + (dropped >> 1);
  return (value + nudge) & ~dropped;
}

// Just above the anchor, float32 has the spacing of the format's subnormals, so adding it rounds to nearest.
// The exact error of that, plus 24 random bits, then says whether to step to a neighbour.
template <bool Stochastic>
IPU_INLINE Bits round_subnormal(Bits magnitude, Bits random, const IpuGrid& grid) {
  Floats shifted = Floats(magnitude) + grid.anchor;
  if (Stochastic) {
    const Floats error = Floats(magnitude) - (shifted - grid.anchor);
    const Bits scaled_error = Bits(__builtin_convertvector(error * grid.error_scale, Ints));
    shifted = Floats(Bits(shifted) + Bits(Ints(scaled_error + (random >> 8)) >> 24));
  }
  return Bits(shifted - grid.anchor);
}

// Without MayBeSubnormal no float arithmetic is done, which is slow on float32's own denormals.
template <bool Stochastic, bool MayBeSubnormal, bool MayBeLarge, class Events>
IPU_INLINE Bits round_any(Bits value, Bits random, const IpuGrid& grid, Events& events, int vector) {
  const Bits magnitude = value & kMagnitude;
  Ints rounded = Ints(round_normal<Stochastic>(magnitude, random, grid.dropped_bits));
  if (MayBeSubnormal) {
    const Ints subnormal = Ints(magnitude) < grid.least_normal;
    rounded = subnormal ? Ints(round_subnormal<Stochastic>(magnitude, random, grid)) : rounded;
  }
  if (events.wanted) events.note_flushed(vector, (rounded == 0) & (Ints(magnitude) > 0));
  if (MayBeLarge) {
    const Ints nan = Ints(magnitude) > kInfinity;
    const Ints beyond = rounded > grid.largest;
    if (events.wanted) events.note_large(vector, beyond & ~nan, (rounded > grid.large) & ~nan, nan);
    const int32_t overflowed = events.nan_on_overflow ? kQuietNan : grid.largest;
    rounded = nan ? Ints(magnitude) : beyond ? Ints{} + overflowed : rounded;
  }
  const Ints with_sign = rounded | Ints(value ^ magnitude);
  return Bits(grid.negative_zero ? with_sign : rounded == 0 ? rounded : with_sign);
}

// Rounds Count vectors into `to`. One look at their range usually shows that the short form will do, and
// that there is nothing to tell `events`.
template <bool Stochastic, int Count, class Events>
IPU_INLINE void round_vectors(const Bits* values, float* to, Stream stream, const IpuGrid& grid, Events& events) {
  const uint32_t wrap = grid.negative_zero;  // zero wraps round and so is not small, unless its sign must go
  Ints highest = Ints(values[0] & kMagnitude);
  Bits lowest = Bits(highest) - wrap;
  IPU_UNROLL for (int i = 1; i < Count; ++i) {
    const Ints magnitude = Ints(values[i] & kMagnitude);
    const Bits below = Bits(magnitude) - wrap;
    highest = magnitude > highest ? magnitude : highest;
    lowest = below < lowest ? below : lowest;
  }
  const Ints large = highest > (events.wanted ? grid.large : grid.largest);
  const Ints small = Ints(lowest < uint32_t(events.wanted ? grid.small : grid.least_normal) - wrap);

  if (!any(large | small)) {
    IPU_UNROLL for (int i = 0; i < Count; ++i) {
      store(to + i * kLanes, round_normal<Stochastic>(values[i], random_bits(stream, i), grid.dropped_bits));
    }
  } else if (!any(large) && grid.least_normal > 1) {
    IPU_UNROLL for (int i = 0; i < Count; ++i) {
      store(to + i * kLanes, round_any<Stochastic, true, false>(values[i], random_bits(stream, i), grid, events, i));
    }
  } else {
    IPU_UNROLL for (int i = 0; i < Count; ++i) store(to + i * kLanes, values[i]);
    for (int i = 0; i < Count; ++i) {
      const Bits value = load(to + i * kLanes), random = random_bits(stream, i);
      store(to + i * kLanes, grid.least_normal > 1 ? round_any<Stochastic, true, true>(value, random, grid, events, i)
                                                   : round_any<Stochastic, false, true>(value, random, grid, events, i));
    }
  }
}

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

// Rounds up to Size neighbours in memory, whose counters are `start` plus the table's.
template <bool Stochastic, int Size>
IPU_INLINE void round_run(const float* from, float* to, int size, const CounterTable<Size>& table, Counters start,
                          const IpuGrid& grid, LaneTally& lanes) {
  constexpr int kVectors = 4;
  int i = 0;
  for (; i + kVectors * kLanes <= size; i += kVectors * kLanes) {
    Bits values[kVectors];
    IPU_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(from + i + v * kLanes);
    round_vectors<Stochastic, kVectors>(values, to + i, {table, i, start}, grid, lanes);
  }
  for (; i < size; i += kLanes) {
    const int count = int(least(size - i, kLanes));
    const Bits random = random_bits({table, i, start}, 0);
    store_first(to + i, round_any<Stochastic, true, true>(load_first(from + i, count), random, grid, lanes, 0), count);
  }
}
