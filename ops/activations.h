// The exponential, and the activations that are made from it, on vectors. Part of rows.cpp.
// The polynomials are minimax fits, with the relative errors given.

IPU_INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7FFFFFFFu); }

// For x <= 0, or NaN. A result below 1.6e-38, where float32's normal numbers end, is 0.
IPU_INLINE Floats exponential(Floats x) {
  const Floats shifted = x * 1.44269504f + 0x1.8p23f;  // Its last bits hold the nearest integer.
  const Floats power = shifted - 0x1.8p23f;
  const Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts.
  Floats sum = r * 0.00138144474f + 0.00836880084f;                    // 3e-9
  sum = ((sum * r + 0.0416683959f) * r + 0.166665199f) * r + 0.499999934f;
  sum = (sum * r + 1.0f) * r + 1.0f;
  const Floats scale = Floats((Bits(shifted) << 23) + 0x3F800000u);
  return x < -87.0f ? Floats{} : sum * scale;
}

// An activation x * gate(x), as the gate and its derivative.
struct Gate {
  Floats value, slope;
};

// The sigmoid of `inner`, a function of x whose derivative is `inner_slope`.
IPU_INLINE Gate sigmoid_gate(Floats inner, Floats inner_slope) {
  const Floats small = exponential(-magnitude(inner));
  const Floats above = 1.0f / (1.0f + small), below = small * above;
  return {inner >= 0.0f ? above : below, above * below * inner_slope};
}

IPU_INLINE Gate silu_gate(Floats x) { return sigmoid_gate(x, spread(1.0f)); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
IPU_INLINE Gate tanh_gelu_gate(Floats x) {
  constexpr float kLinear = 1.5957691216057308f, kCubic = 1.5957691216057308 * 0.044715;
  const Floats square = x * x;
  return sigmoid_gate(x * (kLinear + kCubic * square), kLinear + 3 * kCubic * square);
}

// The normal distribution. Its tail over the bell curve is smooth in t.
IPU_INLINE Gate gelu_gate(Floats x) {
  const Floats bell = exponential(-0.5f * x * x), t = 1.0f / (1.0f + 0.3f * magnitude(x));
  Floats sum = ((t * 0.0360362335f - 0.158713283f) * t + 0.208963962f) * t - 0.0560952489f;  // 1.2e-7
  sum = (((sum * t + 0.129843057f) * t + 0.0995231797f) * t + 0.120816873f) * t + 0.119625167f;
  const Floats tail = sum * t * bell;
  return {x > 0.0f ? 1.0f - tail : tail, bell * 0.3989422804014327f};
}
