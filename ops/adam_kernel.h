// Adam's and AdamW's update in one pass over memory, which also scales the gradient and then clears it. Part of layers.cpp.

IPU_ENTRY void ipu_adam(float* weights, float* gradient, float* means, float* squares, int64_t count,
                        float gradient_scale, float rate, float mean_step, float square_keep, float square_step, float root_scale,
                        float epsilon, float coupled_decay, float decoupled_decay, int threads) {
  share(threads, count, [=](int, int64_t begin, int64_t end) {
    // Copies, which the stores below cannot alias.
    const float lr = rate, a = mean_step, keep = square_keep, b = square_step, scale = root_scale, eps = epsilon;
    const float coupled = coupled_decay, decoupled = decoupled_decay, unscale = gradient_scale;
    float *__restrict w = weights, *__restrict m = means, *__restrict v = squares;
    float* __restrict raw = gradient;
#pragma GCC ivdep
    for (int64_t i = begin; i < end; ++i) {
      const float g = __builtin_fmaf(coupled, w[i], raw[i] * unscale);
      raw[i] = 0;
      m[i] += a * (g - m[i]);
      v[i] = v[i] * keep + b * g * g;
      w[i] -= lr * (m[i] / (__builtin_sqrtf(v[i]) * scale + eps) + decoupled * w[i]);
    }
  });
}
