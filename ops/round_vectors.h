// Rounds vectors of float32 to the float16 grid.
//
// numerics.cpp includes this once for each instruction set, in a namespace that supplies kLanes, the vector
// types Floats, Ints and Bits, and any(). No step depends on whether float32 denormals are flushed.

// Bit patterns of float32 magnitudes, which order as integers do.
constexpr int32_t kLeastNormalHalf = 0x38800000;  // 2^-14
constexpr int32_t kLargeHalf = 0x45FFE000;        // 8188
constexpr int32_t kLargestHalf = 0x477FE000;      // 65504
constexpr int32_t kInfinity = 0x7F800000;
constexpr int32_t kQuietNan = 0x7FC00000;
constexpr uint32_t kMagnitude = 0x7FFFFFFF;
constexpr uint32_t kDroppedBits = 0x1FFF;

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

// Right for zero and for normal halves: a carry out of the dropped bits steps to the next half.
template <bool Stochastic>
IPU_INLINE Bits round_normal(Bits value, Bits random) {
  const Bits nudge = Stochastic ? random >> 19 : ((value >> 13) & 1) + (kDroppedBits >> 1);
  return (value + nudge) & ~kDroppedBits;
}

// In [0.5, 1) float32 has the spacing of subnormal halves, 2^-24, so adding 0.5 rounds to nearest.
// The exact error of that, plus 24 random bits, then says whether to step to a neighbour.
template <bool Stochastic>
IPU_INLINE Bits round_subnormal(Bits magnitude, Bits random) {
  Floats shifted = Floats(magnitude) + 0.5f;
  if (Stochastic) {
    const Floats error = Floats(magnitude) - (shifted - 0.5f);
    const Bits scaled_error = Bits(__builtin_convertvector(error * 0x1p48f, Ints));
    shifted = Floats(Bits(shifted) + Bits(Ints(scaled_error + (random >> 8)) >> 24));
  }
  return Bits(shifted - 0.5f);
}

template <bool Stochastic, bool MayBeLarge, class Events>
IPU_INLINE Bits round_any(Bits value, Bits random, Events& events, int vector) {
  const Bits magnitude = value & kMagnitude;
  const Ints subnormal = Ints(magnitude) < kLeastNormalHalf;
  Ints rounded = subnormal ? Ints(round_subnormal<Stochastic>(magnitude, random))
                           : Ints(round_normal<Stochastic>(magnitude, random));
  if (events.wanted) events.note_flushed(vector, (rounded == 0) & (Ints(magnitude) > 0));
  if (MayBeLarge) {
    const Ints nan = Ints(magnitude) > kInfinity;
    const Ints beyond = rounded > kLargestHalf;
    if (events.wanted) events.note_large(vector, beyond & ~nan, (rounded > kLargeHalf) & ~nan, nan);
    const int32_t overflowed = events.nan_on_overflow ? kQuietNan : kLargestHalf;
    rounded = nan ? Ints(magnitude) : beyond ? Ints{} + overflowed : rounded;
  }
  return Bits(rounded) | (value ^ magnitude);
}

// Rounds Count vectors into `to`. One look at their range usually shows that the short form will do, and
// that there is nothing to tell `events`.
template <bool Stochastic, int Count, class Events>
IPU_INLINE void round_vectors(const Bits* values, float* to, Stream stream, Events& events) {
  Ints highest = Ints(values[0] & kMagnitude);
  Bits lowest = Bits(highest) - 1;  // zero wraps round, and so does not count as small
  IPU_UNROLL for (int i = 1; i < Count; ++i) {
    const Ints magnitude = Ints(values[i] & kMagnitude);
    const Bits below = Bits(magnitude) - 1;
    highest = magnitude > highest ? magnitude : highest;
    lowest = below < lowest ? below : lowest;
  }
  const Ints large = highest > kLargeHalf;
  const Ints small = Ints(lowest < uint32_t(kLeastNormalHalf - 1));

  if (!any(large | small)) {
    IPU_UNROLL for (int i = 0; i < Count; ++i) {
      const Bits random = random_bits(stream, i);
      store(to + i * kLanes, round_normal<Stochastic>(values[i], random));
    }
  } else if (!any(large)) {
    IPU_UNROLL for (int i = 0; i < Count; ++i) {
      const Bits random = random_bits(stream, i);
      store(to + i * kLanes, round_any<Stochastic, false>(values[i], random, events, i));
    }
  } else {
    IPU_UNROLL for (int i = 0; i < Count; ++i) store(to + i * kLanes, values[i]);
    for (int i = 0; i < Count; ++i) {
      const Bits random = random_bits(stream, i);
      store(to + i * kLanes, round_any<Stochastic, true>(load(to + i * kLanes), random, events, i));
    }
  }
}
