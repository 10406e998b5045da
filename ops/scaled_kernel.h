// Rounds into a new tensor, under a scale for each block or for each slice. ipu_core/numerics/scaled.py states
// the rules. Included once for each instruction set, after rounding_kernel.h.
//
// A unit of work finds the largest magnitudes of up to kStrip blocks, turns those into scales a vector at a time,
// and then rounds the same values, which are still in cache.

IPU_INLINE Ints greater(Ints a, Ints b) { return a > b ? a : b; }
IPU_INLINE Ints clamp(Ints value, int32_t low, int32_t high) {
  return value < low ? Ints{} + low : value > high ? Ints{} + high : value;
}

// Zeros follow the first `count` values.
IPU_INLINE Bits load_up_to(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : load_first(from, int(count));
}

IPU_INLINE int32_t highest_of(const float* from, int64_t count) {
  Ints highest = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) highest = greater(highest, Ints(load(from + i) & kMagnitude));
  if (i < count) highest = greater(highest, Ints(load_first(from + i, int(count - i)) & kMagnitude));
  return highest_lane(highest);
}

int32_t highest_magnitude(const float* from, int64_t count) { return highest_of(from, count); }

struct Strip {
  alignas(64) int32_t highest[kStrip];
  alignas(64) float inverse[kStrip], scale[kStrip];
};

void choose_scales(Strip& strip, int count, int rule, int32_t largest, int32_t tensor_highest) {
  constexpr int32_t kLeastDivisor = (127 - 90) << 23, kMostDivisor = (127 + 126) << 23;  // quotients stay normal
  const Ints tensor = Ints{} + tensor_highest;
  const Floats amax = Floats(clamp(tensor, kLeastDivisor, kMostDivisor));
  const Floats outer = amax / (448.0f * 6.0f), outer_inverse = 1.0f / outer;
  for (int i = 0; i < count; i += kLanes) {
    const Ints highest = rule >= kIpuFloor ? Ints(load(strip.highest + i)) : tensor;
    Floats inverse, scale;
    if (rule == kIpuNvfp4) {
      const Ints wanted = clamp(Ints(Floats(highest) / 6.0f / outer), 0x3C800000, 0x43E00000);  // 2^-6 to 448
      const Floats inner = Floats(round_normal<false>(Bits(wanted), Bits{}, 20));
      inverse = outer_inverse / inner;
      scale = outer * inner;
    } else if (rule == kIpuExact) {
      inverse = Floats(Ints{} + largest) / amax;
      scale = 1.0f / inverse;
    } else {
      const Ints finite = clamp(highest, 0, kInfinity);
      Ints exponent = rule == kIpuFloor ? (finite >> 23) - (largest >> 23) : (finite - largest + 0x7FFFFF) >> 23;
      exponent = rule == kIpuPowerOfTwo ? clamp(exponent, -32, 31) : clamp(exponent, -127, 254 - (largest >> 23));
      exponent = highest == 0 ? highest : exponent;  // any would do, and 2^-127 is slow
      inverse = Floats((127 - exponent) << 23);
      scale = Floats(greater((127 + exponent) << 23, Ints{} + (1 << 22)));
    }
    store(strip.inverse + i, Bits(inverse));
    store(strip.scale + i, Bits(greater(highest, tensor) > kInfinity ? Ints{} + kQuietNan : Ints(scale)));
  }
}

// The bits of round_any in fewer steps, for the at most 5 mantissa bits that a scaled format has. A NaN is left
// to its scale.
template <bool Stochastic>
IPU_INLINE Ints round_narrow(Ints magnitude, Bits random, const IpuGrid& grid) {
  const Ints binade = greater(magnitude & kInfinity, Ints{} + grid.least_normal);
  if (!Stochastic) {
    const Floats anchor = Floats(binade + (grid.dropped_bits << 23));
    return Ints(Floats(magnitude) + anchor - anchor);
  }
  const Ints tick = binade - ((47 - grid.dropped_bits) << 23);  // the spacing here, over 2^24
  const Ints ticks = __builtin_convertvector(Floats(magnitude) * Floats((254 << 23) - tick), Ints);
  return Ints(__builtin_convertvector((ticks + Ints(random >> 8)) & ~0xFFFFFF, Floats) * Floats(tick));
}

template <bool Stochastic>
IPU_INLINE Bits round_scaled(Bits value, Floats inverse, Floats scale, Bits random, const IpuGrid& grid,
                             LaneTally& lanes) {
  const Ints magnitude = Ints(Floats(value & kMagnitude) * inverse);
  const int32_t limit = grid.largest + (lanes.wanted << 23);  // only a count needs to see beyond the largest
  Ints rounded = round_narrow<Stochastic>(magnitude > limit ? Ints{} + limit : magnitude, random, grid);
  if (lanes.wanted) {
    lanes.note_flushed(0, (rounded == 0) & (magnitude > 0));
    lanes.note_large(0, rounded > grid.largest, rounded > grid.large, Ints{});
    rounded = rounded > grid.largest ? Ints{} + grid.largest : rounded;
  }
  const float zero = grid.negative_zero ? -0.0f : 0.0f;  // adding the one changes nothing, and the other only -0
  return Bits(Floats(Bits(rounded) | (value & ~kMagnitude)) * scale + zero);
}

// With PerValue, each value has a scale of its own. Otherwise all have the first.
template <bool Stochastic, bool PerValue>
IPU_INLINE void round_scaled_run(const float* from, float* to, int size, const float* inverses, const float* scales,
                                 Stream stream, const IpuGrid& grid, LaneTally& lanes) {
  Floats inverse = *inverses - Floats{}, scale = *scales - Floats{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes, stream.odd += kLanes, stream.other += kLanes) {
    if (PerValue) inverse = Floats(load(inverses + i)), scale = Floats(load(scales + i));
    store(to + i, round_scaled<Stochastic>(load(from + i), inverse, scale, random_bits(stream, 0), grid, lanes));
  }
  if (i == size) return;
  if (PerValue) inverse = Floats(load(inverses + i)), scale = Floats(load(scales + i));
  const Bits value = load_first(from + i, size - i);
  store_first(to + i, round_scaled<Stochastic>(value, inverse, scale, random_bits(stream, 0), grid, lanes), size - i);
}

// Blocks lie along memory. The unit is up to kStrip of them, which may span rows.
template <bool Stochastic>
IPU_INLINE void round_rows(const ScaledJob& job, int64_t slice, int64_t unit, Counters start, const IpuGrid& grid,
                           Strip& strip, LaneTally& lanes) {
  const int64_t length = job.shape.length, block = job.block, first = unit * job.unit_blocks;
  const int count = int(least(job.unit_blocks, job.shape.outer * job.row_blocks - first));
  const float* from = job.from + slice * job.slice_size;
  float* to = job.to + slice * job.slice_size;
  const bool per_block = job.rule >= kIpuFloor;
  int64_t starts[kStrip + 1], column = first % job.row_blocks * block;
  starts[0] = first / job.row_blocks * length + column;
  for (int i = 0; i < count; ++i) {
    const int64_t size = least(block, length - column);
    if (per_block) strip.highest[i] = highest_of(from + starts[i], size);
    starts[i + 1] = starts[i] + size;
    column = column + size == length ? 0 : column + size;
  }
  choose_scales(strip, count, job.rule, grid.largest, job.highest[slice]);
  for (int i = 0; i < count; ++i) {
    const Stream stream(job.counters, 0, start + advance_by(starts[i]));
    round_scaled_run<Stochastic, false>(from + starts[i], to + starts[i], int(starts[i + 1] - starts[i]),
                                        strip.inverse + i, strip.scale + i, stream, grid, lanes);
  }
}

// Blocks lie across memory. The unit is one row of blocks, kStrip columns at a time.
template <bool Stochastic>
IPU_INLINE void round_columns(const ScaledJob& job, int64_t slice, int64_t unit, Counters start, const IpuGrid& grid,
                              Strip& strip, LaneTally& lanes) {
  const int64_t length = job.shape.length, inner = job.shape.inner;
  const int64_t outer = unit / job.row_blocks, first = unit % job.row_blocks * job.block;
  const int64_t rows = least(job.block, length - first);
  for (int64_t column = 0; column < inner; column += kStrip) {
    const int count = int(least(kStrip, inner - column));
    const int64_t corner = slice * job.slice_size + (outer * length + first) * inner + column;
    for (int64_t row = 0; row < rows && job.rule >= kIpuFloor; ++row) {
      for (int i = 0; i < count; i += kLanes) {
        const Ints magnitude = Ints(load_up_to(job.from + corner + row * inner + i, count - i) & kMagnitude);
        store(strip.highest + i, Bits(row ? greater(magnitude, Ints(load(strip.highest + i))) : magnitude));
      }
    }
    choose_scales(strip, count, job.rule, grid.largest, job.highest[slice]);
    for (int64_t row = 0; row < rows; ++row) {
      const Stream stream(job.counters, 0, start + advance_by((outer * inner + column) * length + first + row));
      round_scaled_run<Stochastic, true>(job.from + corner + row * inner, job.to + corner + row * inner, count,
                                         strip.inverse, strip.scale, stream, grid, lanes);
    }
  }
}

template <bool Stochastic>
void round_units(const ScaledJob& job, int64_t task, IpuTally& tally) {
  const IpuGrid grid = job.grid;
  const int64_t first = task * job.units_per_task;
  const int64_t end = least(first + job.units_per_task, job.shape.slices * job.slice_units);
  Strip strip = {};
  for (int64_t number = first; number < end; ++number) {
    const int64_t slice = number / job.slice_units, unit = number % job.slice_units;
    const Counters start = Stochastic ? first_counters(job.keys[slice], job.site) : Counters{};
    LaneTally lanes = {job.counted, false, {}, {}, {}, {}};
    job.shape.inner == 1 ? round_rows<Stochastic>(job, slice, unit, start, grid, strip, lanes)
                         : round_columns<Stochastic>(job, slice, unit, start, grid, strip, lanes);
    if (job.counted) lanes.add_to(tally);
  }
}

void scaled_task(const void* context, int64_t task, IpuTally& tally) {
  const ScaledJob& job = *static_cast<const ScaledJob*>(context);
  job.keys ? round_units<true>(job, task, tally) : round_units<false>(job, task, tally);
}
