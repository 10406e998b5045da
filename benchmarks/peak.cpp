// Float32 fused multiply-adds and nothing else, on the widest vectors that -march=native allows.
#if defined(__AVX512F__)
#include <immintrin.h>
#define FMA(a, b, c) _mm512_fmadd_ps(a, b, c)
using Vector = __m512;
constexpr int CHAINS = 24;  // Enough to hide the latency, and few enough to stay in registers.
#elif defined(__FMA__)
#include <immintrin.h>
#define FMA(a, b, c) _mm256_fmadd_ps(a, b, c)
using Vector = __m256;
constexpr int CHAINS = 12;
#elif defined(__aarch64__)
#include <arm_neon.h>
#define FMA(a, b, c) vfmaq_f32(c, a, b)
using Vector = float32x4_t;
constexpr int CHAINS = 24;
#else
#error "This processor has no vector FMA that the benchmark knows."
#endif

constexpr int LANES = sizeof(Vector) / sizeof(float);

extern "C" int vector_bits() { return 32 * LANES; }

// Adds a * b to each lane of each chain, `steps` times, and returns all that was added.
// With a = b = 1 and under 2^23 steps, that is exactly the number of multiply-adds done.
extern "C" double multiply_add(int steps, float a, float b) {
  const Vector left = Vector{} + a, right = Vector{} + b;
  Vector sums[CHAINS];
#pragma GCC unroll 32
  for (int i = 0; i < CHAINS; ++i) sums[i] = Vector{} + float(i);  // Equal chains would be merged.
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 32
    for (int i = 0; i < CHAINS; ++i) sums[i] = FMA(left, right, sums[i]);
  }
  double added = 0;
#pragma GCC unroll 32
  for (int i = 0; i < CHAINS; ++i) {
    const Vector sum = sums[i];
    for (int lane = 0; lane < LANES; ++lane) added += sum[lane] - i;
  }
  return added;
}
