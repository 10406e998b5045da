// The scalar half of the hash behind stochastic rounding. ipu_core/numerics/keys.py describes all of it.
#pragma once

#include <stdint.h>

inline uint64_t fold(uint64_t key, uint64_t value) {
  uint64_t z = (key + 1) * 0x9E3779B97F4A7C15ull + value;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}

// The hash mixes two counters. Both are linear in the logical index, so the kernels tabulate them for one
// tile, and move the table to any other tile or seed by an addition.
struct Counters {
  uint32_t odd, other;
};

inline Counters operator+(Counters a, Counters b) { return {a.odd + b.odd, a.other + b.other}; }

inline Counters advance_by(int64_t elements) {
  return {uint32_t(elements) * 0x9E3779BAu, uint32_t(elements) * 0x6A09E667u};
}

inline Counters first_counters(uint64_t key, uint64_t site) {
  const uint64_t seed = fold(key, site);
  return {uint32_t(seed) | 1u, uint32_t(seed >> 32)};
}

template <int Size>
struct CounterTable {
  uint32_t odd[Size], other[Size];

  Counters get(int i) const { return {odd[i], other[i]}; }
  void set(int i, Counters value) {
    odd[i] = value.odd;
    other[i] = value.other;
  }
};

// The counters of some consecutive elements: `start`, plus the entries of a table from `first` on.
struct Stream {
  const uint32_t *odd, *other;
  Counters start;

  template <int Size>
  Stream(const CounterTable<Size>& table, int first, Counters start)
      : odd(table.odd + first), other(table.other + first), start(start) {}
};
