// Batch norm in training, over `rows` pixels of `channels` values each. Part of layers.cpp.

constexpr int kMaxNormChannels = 256;
constexpr int kNormBlock = 256;  // Rows summed in float32. The blocks' sums are added in float64.

struct ChannelSums {
  double first[kMaxNormChannels], second[kMaxNormChannels];
};

// Sums a and a * (x - centre) down a panel of one block, where a is the gradient, or without one x - centre.
template <bool WithGradient>
IPU_INLINE void sum_panel(const float* x, const float* gradient, const float* centre, int64_t rows, int channels,
                          float* first, float* second) {
  constexpr int kChains = 2;  // to hide the latency of an addition
  Floats sums[kChains][kVectors] = {}, products[kChains][kVectors] = {};
  auto add_row = [&](int64_t row, int chain) {
    IPU_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t offset = row * channels + v * kLanes;
      const Floats centred = at(x + offset) - at(centre + v * kLanes);
      const Floats value = WithGradient ? at(gradient + offset) : centred;
      sums[chain][v] += value;
      products[chain][v] += value * centred;
    }
  };
  for (int64_t row = 0; row + 1 < rows; row += kChains) add_row(row, 0), add_row(row + 1, 1);
  if (rows % kChains) add_row(rows - 1, 0);
  IPU_UNROLL for (int v = 0; v < kVectors; ++v) {
    at(first + v * kLanes) = sums[0][v] + sums[1][v];
    at(second + v * kLanes) = products[0][v] + products[1][v];
  }
}

// Leaves in sums[0] the totals of d and d * d, where d is x less its first row. With a gradient g, they are
// those of g and g * (x - mean).
template <bool WithGradient>
void sum_channels(const float* x, const float* gradient, const float* mean, int64_t rows, int channels,
                  ChannelSums* sums, int threads) {
  share(threads, rows, [=](int part, int64_t begin, int64_t end) {
    ChannelSums& own = sums[part];
    for (int c = 0; c < channels; ++c) own.first[c] = own.second[c] = 0;
    for (int64_t row = begin; row < end; row += kNormBlock) {
      const int64_t count = least(kNormBlock, end - row), start = row * channels;
      // Measuring from the block's first row keeps a large mean from drowning the variance.
      const float* centre = WithGradient ? mean : x + start;
      float first[kMaxNormChannels], second[kMaxNormChannels];
      for (int c = 0; c < channels; c += kPanel) {
        sum_panel<WithGradient>(x + start + c, WithGradient ? gradient + start + c : nullptr, centre + c, count,
                                channels, first + c, second + c);
      }
      for (int c = 0; c < channels; ++c) {
        const double shift = WithGradient ? 0.0 : double(centre[c]) - x[c];
        own.first[c] += first[c] + count * shift;
        own.second[c] += WithGradient ? second[c] : second[c] + shift * (2.0 * first[c] + count * shift);
      }
    }
  });
  for (int part = 1; part < threads; ++part) {
    for (int c = 0; c < channels; ++c) {
      sums->first[c] += sums[part].first[c];
      sums->second[c] += sums[part].second[c];
    }
  }
}

// `statistics` gets four rows: the mean, the inverse deviation, and the new running mean and variance.
IPU_ENTRY void ipu_norm_statistics(const float* x, const float* running_mean, const float* running_variance,
                                   float* statistics, int64_t rows, int channels, double momentum, double epsilon,
                                   ChannelSums* sums, int threads) {
  sum_channels<false>(x, nullptr, nullptr, rows, channels, sums, threads);
  for (int c = 0; c < channels; ++c) {
    const double shift = sums->first[c] / rows, difference = sums->second[c] / rows - shift * shift;
    const double mean = x[c] + shift;
    const double variance = difference < 0 ? 0 : difference;
    statistics[c] = mean;
    statistics[channels + c] = 1 / __builtin_sqrt(variance + epsilon);
    statistics[2 * channels + c] = momentum * mean + (1 - momentum) * running_mean[c];
    statistics[3 * channels + c] = momentum * variance * rows / (rows - 1) + (1 - momentum) * running_variance[c];
  }
}

// `gradients` gets two rows: the weight's and the bias's.
IPU_ENTRY void ipu_norm_weight_gradients(const float* gradient, const float* x, const float* mean,
                                         const float* inverse_deviation, float* gradients, int64_t rows,
                                         int channels, ChannelSums* sums, int threads) {
  sum_channels<true>(x, gradient, mean, rows, channels, sums, threads);
  for (int c = 0; c < channels; ++c) {
    gradients[c] = sums->second[c] * inverse_deviation[c];
    gradients[channels + c] = sums->first[c];
  }
}

// Writes value(offset, channel) for every vector of the tensor.
template <class Value>
void write_rows(const Output& result, int64_t rows, int channels, int threads, const Value& value) {
  share(threads, rows, [&](int, int64_t begin, int64_t end) {
    const Output output = result;
    const Value own = value;
    const int64_t width = channels;
    for (int64_t start = begin * width; start < end * width; start += width) {
      for (int c = 0; c < width; c += kPanel) {
        IPU_UNROLL for (int i = 0; i < kPanel; i += kLanes) output.write(start + c + i, own(start + c + i, c + i));
      }
    }
  });
}

IPU_ENTRY void ipu_normalise(const float* x, const float* weight, const float* bias, const float* mean,
                             const float* inverse_deviation, int64_t rows, int channels, IPU_OUTPUT_ARGUMENTS,
                             int threads) {
  float scales[kMaxNormChannels];
  for (int c = 0; c < channels; ++c) scales[c] = weight[c] * inverse_deviation[c];
  const float* scale = scales;
  write_rows(IPU_OUTPUT, rows, channels, threads,
             [=](int64_t offset, int c) { return (at(x + offset) - at(mean + c)) * at(scale + c) + at(bias + c); });
}

IPU_ENTRY void ipu_norm_input_gradient(const float* gradient, const float* x, const float* weight,
                                       const float* mean, const float* inverse_deviation, const float* gradients,
                                       int64_t rows, int channels, IPU_OUTPUT_ARGUMENTS, int threads) {
  float table[3][kMaxNormChannels];
  for (int c = 0; c < channels; ++c) {
    table[0][c] = weight[c] * inverse_deviation[c];
    table[1][c] = gradients[c] * inverse_deviation[c] / rows;
    table[2][c] = gradients[channels + c] / rows;
  }
  const float *scale = table[0], *slope = table[1], *average = table[2];
  write_rows(IPU_OUTPUT, rows, channels, threads, [=](int64_t offset, int c) {
    const Floats centred = at(x + offset) - at(mean + c);
    return (at(gradient + offset) - at(average + c) - centred * at(slope + c)) * at(scale + c);
  });
}
