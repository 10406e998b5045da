// What GCC's vector types cannot say: partial loads and stores, sums across lanes, and transposing. Part of rows.cpp.
#include <immintrin.h>

typedef uint32_t Bits __attribute__((vector_size(4 * kLanes), aligned(4)));

#if IPU_LANES == 16
IPU_INLINE Floats spread(float value) { return _mm512_set1_ps(value); }
IPU_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }
IPU_INLINE __mmask16 first(int count) { return __mmask16((1u << count) - 1); }
IPU_INLINE Bits load_first(const float* from, int count) { return Bits(_mm512_maskz_loadu_ps(first(count), from)); }
IPU_INLINE void store_first(float* to, Bits value, int count) { _mm512_mask_storeu_ps(to, first(count), __m512(value)); }
IPU_INLINE float total(Floats values) { return _mm512_reduce_add_ps(values); }
IPU_INLINE float highest(Floats values) { return _mm512_reduce_max_ps(values); }
IPU_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }

IPU_INLINE void interleave(Floats a, Floats b, Floats& low, Floats& high) {
  const Ints order = (lane_numbers() >> 1) + (lane_numbers() & 1) * 16;
  low = _mm512_permutex2var_ps(a, __m512i(order), b);
  high = _mm512_permutex2var_ps(a, __m512i(order + 8), b);
}
#else
IPU_INLINE Floats spread(float value) { return _mm256_set1_ps(value); }
IPU_INLINE bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
IPU_INLINE Ints lane_numbers() { return Ints{0, 1, 2, 3, 4, 5, 6, 7}; }
IPU_INLINE __m256i first(int count) { return __m256i(lane_numbers() < count); }
IPU_INLINE Bits load_first(const float* from, int count) { return Bits(_mm256_maskload_ps(from, first(count))); }
IPU_INLINE void store_first(float* to, Bits value, int count) { _mm256_maskstore_ps(to, first(count), __m256(value)); }

IPU_INLINE float total(Floats values) {
  __m128 sums = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
  sums = _mm_add_ps(sums, _mm_movehl_ps(sums, sums));
  return sums[0] + sums[1];
}

IPU_INLINE float highest(Floats values) {
  __m128 most = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
  most = _mm_max_ps(most, _mm_movehl_ps(most, most));
  return most[0] > most[1] ? most[0] : most[1];
}

IPU_INLINE void interleave(Floats a, Floats b, Floats& low, Floats& high) {
  const __m256 lows = _mm256_unpacklo_ps(a, b), highs = _mm256_unpackhi_ps(a, b);
  low = _mm256_permute2f128_ps(lows, highs, 0x20);
  high = _mm256_permute2f128_ps(lows, highs, 0x31);
}
#endif

// Each perfect shuffle of the rows moves one bit of an element's row number into its column number.
IPU_INLINE void transpose(Floats (&square)[kLanes]) {
  IPU_UNROLL for (int bit = 1; bit < kLanes; bit *= 2) {
    Floats next[kLanes];
    IPU_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      interleave(square[i], square[i + kLanes / 2], next[2 * i], next[2 * i + 1]);
    }
    IPU_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// One vector of a row. A row's last may be short, and then reads as zeros beyond the end.
struct Whole {
  int64_t column;
  IPU_INLINE Floats read(const float* row) const { return at(row + column); }
  IPU_INLINE void write(float* row, Floats values) const { at(row + column) = values; }
  IPU_INLINE Floats padded(Floats values, float) const { return values; }
};

struct Short {
  int64_t column;
  int count;
  IPU_INLINE Floats read(const float* row) const { return Floats(load_first(row + column, count)); }
  IPU_INLINE void write(float* row, Floats values) const { store_first(row + column, Bits(values), count); }
  IPU_INLINE Floats padded(Floats values, float pad) const { return lane_numbers() < count ? values : spread(pad); }
};

#define IPU_VISIT(piece) (auto piece) __attribute__((always_inline))

template <class Visit>
IPU_INLINE void each_piece(int64_t columns, const Visit& visit) {
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) visit(Whole{column});
  if (column < columns) visit(Short{column, int(columns - column)});
}
