// Float16 conversions for custom ops. They have no branches, so that loops over them can be vectorised.
#pragma once

#include <cstring>

#include "custom_op.h"

namespace ipu {

template <class To, class From>
inline To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float to_float(Half half) {
  const int32_t magnitude = half.bits & 0x7FFF;
  const int32_t rebias = magnitude >= 0x7C00 ? 0x70000000 : 0x38000000;  // inf and NaN keep a full exponent
  const int32_t subnormal = same_bits<int32_t>(float(magnitude) * (1.0f / (1 << 24)));
  const uint32_t bits = magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias;
  return same_bits<float>(bits | uint32_t(half.bits & 0x8000) << 16);
}

// Rounds to nearest even. As on an IPU, overflow saturates at 65504.
inline Half to_half(float value) {
  const uint32_t bits = same_bits<uint32_t>(value);
  const int32_t magnitude = bits & 0x7FFFFFFF;
  const int32_t clamped = magnitude < 0x477FE000 ? magnitude : 0x477FE000;
  const int32_t normal = (clamped - 0x38000000 + 0xFFF + ((clamped >> 13) & 1)) >> 13;
  // In [0.5, 1) float32 has the spacing of subnormal halves.
  const int32_t subnormal = same_bits<int32_t>(same_bits<float>(clamped) + 0.5f) - 0x3F000000;
  const int32_t rounded = magnitude > 0x7F800000 ? 0x7E00 : clamped < 0x38800000 ? subnormal : normal;
  return {uint16_t(rounded | (bits >> 16 & 0x8000))};
}

}  // namespace ipu
