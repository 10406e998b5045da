// The scalar half of the hash behind stochastic rounding. ipu_core/numerics/keys.py describes all of it.
#pragma once

#include <stdint.h>

inline uint64_t fold(uint64_t key, uint64_t value) {
  uint64_t z = (key + 1) * 0x9E3779B97F4A7C15ull + value;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}

// An element's phase is linear in its logical index, so a table of phases serves every tile of a tensor.
inline uint32_t phase_of(int64_t logical_index) { return uint32_t(logical_index) * 0x9E3779BAu; }

struct Stream {
  uint32_t offset, mask;
};

inline Stream stream_of(uint64_t key, uint64_t site) {
  const uint64_t seed = fold(key, site);
  return {uint32_t(seed) | 1u, uint32_t(seed >> 32)};
}
