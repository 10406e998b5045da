// A 2-D convolution and its gradients, as products over tables of offsets. Part of layers.cpp.
//
// A thread takes a few images at a time, and pads them in a scratch space that stays in its cache. All three
// products then run on one tile of registers, with no copy of the windows.

constexpr int kTileRows = kLanes == 16 ? 10 : 6;
constexpr int kPixelBlock = 120;  // The gradients go over so many pixels at a time, to stay in the first cache.

struct Convolution {
  int64_t images, in_channels, height, width, top, left, padded_height, padded_width;
  int64_t out_channels, pixels, taps, chunk_images, workspace_stride;
  const int32_t* corners;  // Where each output pixel's window starts in a padded chunk.
  const int32_t* terms;    // From a window's corner to each tap and input channel.

  int64_t term_count() const { return taps * in_channels; }
  int64_t padded_size() const { return padded_height * padded_width * in_channels; }
  int64_t weight_count() const { return term_count() * out_channels; }
  bool is_padded() const { return padded_height != height || padded_width != width; }

  // The workspace has a share for the packed weights, then one for each thread: its sums, then its scratch.
  float* sums(float* workspace, int part) const { return workspace + (part + 1) * workspace_stride; }
  float* scratch(float* workspace, int part) const { return sums(workspace, part) + weight_count() + out_channels; }

  // Calls visit(offset in the images, offset in the padded chunk) for each line of `count` images.
  template <class Visit>
  IPU_INLINE void each_line(int64_t first, int64_t count, const Visit& visit) const {
    for (int64_t image = 0; image < count; ++image) {
      for (int64_t y = 0; y < height; ++y) {
        visit(((first + image) * height + y) * width * in_channels,
              ((image * padded_height + top + y) * padded_width + left) * in_channels);
      }
    }
  }

  // Calls visit(padded images, number of their first output pixel, pixel count) for each chunk.
  template <class Visit>
  IPU_INLINE void each_chunk(const float* x, float* padded, int64_t begin, int64_t end, const Visit& visit) const {
    if (is_padded()) clear(padded, chunk_images * padded_size());
    for (int64_t first = begin; first < end; first += chunk_images) {
      const int64_t count = least(chunk_images, end - first), line_bytes = width * in_channels * sizeof(float);
      if (is_padded()) each_line(first, count, [&](int64_t from, int64_t to) { memcpy(padded + to, x + from, line_bytes); });
      visit(is_padded() ? padded : x + first * padded_size(), first * pixels, count * pixels);
    }
  }
};

// Calls take(row, column, sum over k of left[row_offset(row) + term_offset(k)] * right[k * stride + column]),
// for each row in [begin, end) and each vector of a panel's columns.
template <class RowOffset, class TermOffset, class Take>
__attribute__((noinline)) void multiply(const float* left, RowOffset row_offset, int64_t begin, int64_t end,
                                        TermOffset term_offset, int64_t terms, const float* right, int64_t stride,
                                        Take take) {
  for (int64_t first = begin; first < end; first += kTileRows) {
    const float* rows[kTileRows];
    IPU_UNROLL for (int r = 0; r < kTileRows; ++r) rows[r] = left + row_offset(least(first + r, end - 1));
    Floats sums[kTileRows][kVectors] = {};
    const float* panel = right;
#pragma GCC unroll 2
    for (int64_t k = 0; k < terms; ++k, panel += stride) {
      const int64_t offset = term_offset(k);
      IPU_UNROLL for (int r = 0; r < kTileRows; ++r) {
        IPU_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += rows[r][offset] * at(panel + v * kLanes);
      }
    }
    IPU_UNROLL for (int r = 0; r < kTileRows; ++r) {
      if (first + r >= end) break;
      IPU_UNROLL for (int v = 0; v < kVectors; ++v) take(first + r, v * kLanes, sums[r][v]);
    }
  }
}

IPU_INLINE auto from_table(const int32_t* offsets) {
  return [offsets](int64_t index) { return int64_t(offsets[index]); };
}

IPU_INLINE auto in_steps(int64_t step) {
  return [step](int64_t index) { return index * step; };
}

// Calls visit(index in torch's weight, output channel, input channel, tap), for a share of the output channels.
template <class Visit>
void each_weight(const Convolution& conv, int threads, const Visit& visit) {
  share(threads, conv.out_channels / kPanel, [&](int, int64_t begin, int64_t end) {
    const int64_t inputs = conv.in_channels, taps = conv.taps;
    for (int64_t panel = begin * kPanel; panel < end * kPanel; panel += kPanel) {
      for (int64_t in = 0; in < inputs; ++in) {
        for (int64_t tap = 0; tap < taps; ++tap) {
          IPU_UNROLL for (int64_t out = panel; out < panel + kPanel; ++out) {
            visit((out * inputs + in) * taps + tap, uint64_t(out), uint64_t(in), tap);
          }
        }
      }
    }
  });
}

IPU_ENTRY void ipu_convolve(const Convolution* convolution, const float* x, const float* weight, const float* bias,
                            float* workspace, IPU_OUTPUT_ARGUMENTS, int threads) {
  const Convolution conv = *convolution;
  const Output output = IPU_OUTPUT;
  const int64_t terms = conv.term_count(), outputs = conv.out_channels;
  each_weight(conv, threads, [=](int64_t index, uint64_t out, uint64_t in, int64_t tap) {
    workspace[(out / kPanel * terms + tap * conv.in_channels + in) * kPanel + out % kPanel] = weight[index];
  });
  share(threads, conv.images, [&](int part, int64_t begin, int64_t end) {
    conv.each_chunk(x, conv.scratch(workspace, part), begin, end, [&](const float* padded, int64_t first, int64_t count) {
      for (int64_t panel = 0; panel < outputs; panel += kPanel) {
        const int64_t start = first * outputs + panel;
        const float no_bias[kPanel] = {};
        const float* shift = bias ? bias + panel : no_bias;
        multiply(padded, from_table(conv.corners), 0, count, from_table(conv.terms), terms, workspace + panel * terms,
                 kPanel, [=](int64_t pixel, int c, Floats sum) {
                   output.write(start + pixel * outputs + c, sum + at(shift + c));
                 });
      }
    });
  });
}

// Each tap's share of a pixel's gradient is added where that tap read, so strides waste no work.
IPU_ENTRY void ipu_convolution_input_gradient(const Convolution* convolution, const float* gradient,
                                              const float* weight, float* workspace, IPU_OUTPUT_ARGUMENTS,
                                              int threads) {
  const Convolution conv = *convolution;
  const int64_t terms = conv.term_count(), outputs = conv.out_channels;
  each_weight(conv, threads, [=](int64_t index, uint64_t out, uint64_t in, int64_t tap) {
    workspace[(tap * conv.in_channels + in / kPanel * kPanel) * outputs + out * kPanel + in % kPanel] = weight[index];
  });
  share(threads, conv.images, [&](int part, int64_t begin, int64_t end) {
    const Output output = IPU_OUTPUT;
    float* padded = conv.scratch(workspace, part);
    const int32_t* corners = conv.corners;
    for (int64_t first = begin; first < end; first += conv.chunk_images) {
      const int64_t images = least(conv.chunk_images, end - first), count = images * conv.pixels;
      clear(padded, images * conv.padded_size());
      for (int64_t block = 0; block < count; block += kPixelBlock) {
        for (int64_t term = 0; term < terms; term += kPanel) {
          float* target = padded + conv.terms[term];
          multiply(gradient + first * conv.pixels * outputs, in_steps(outputs), block, least(block + kPixelBlock, count),
                   [](int64_t k) { return k; }, outputs, workspace + term * outputs, kPanel,
                   [=](int64_t pixel, int c, Floats sum) { at(target + corners[pixel] + c) += sum; });
        }
      }
      const int64_t line = conv.width * conv.in_channels;
      conv.each_line(first, images, [&](int64_t to, int64_t from) {
        for (int64_t i = 0; i < line; i += kLanes) output.write(to + i, at(padded + from + i));
      });
    }
  });
}

IPU_ENTRY void ipu_convolution_weight_gradients(const Convolution* convolution, const float* gradient,
                                                const float* x, float* workspace, float* weight_gradient,
                                                float* bias_gradient, int threads) {
  const Convolution conv = *convolution;
  const int64_t terms = conv.term_count(), outputs = conv.out_channels, sum_count = (terms + 1) * outputs;
  share(threads, conv.images, [&](int part, int64_t begin, int64_t end) {
    float* sums = conv.sums(workspace, part);  // A row for each term, then one for the bias.
    clear(sums, sum_count);
    conv.each_chunk(x, conv.scratch(workspace, part), begin, end, [&](const float* padded, int64_t first, int64_t count) {
      for (int64_t block = 0; block < count; block += kPixelBlock) {
        const int64_t pixels = least(kPixelBlock, count - block);
        for (int64_t panel = 0; panel < outputs; panel += kPanel) {
          const float* columns = gradient + (first + block) * outputs + panel;
          alignas(64) float packed[kPixelBlock * kPanel];
          Floats totals[kVectors] = {};
          for (int64_t pixel = 0; pixel < pixels; ++pixel) {
            IPU_UNROLL for (int v = 0; v < kVectors; ++v) {
              totals[v] += at(packed + pixel * kPanel + v * kLanes) = at(columns + pixel * outputs + v * kLanes);
            }
          }
          float* target = sums + panel;
          IPU_UNROLL for (int v = 0; v < kVectors; ++v) at(target + terms * outputs + v * kLanes) += totals[v];
          multiply(padded, from_table(conv.terms), 0, terms, from_table(conv.corners + block), pixels, packed, kPanel,
                   [=](int64_t term, int c, Floats sum) { at(target + term * outputs + c) += sum; });
        }
      }
    });
  });
  float* totals = conv.sums(workspace, 0);
  share(threads, sum_count / kLanes, [&](int, int64_t begin, int64_t end) {
    for (int part = 1; part < threads; ++part) {
      const float* sums = conv.sums(workspace, part);
      for (int64_t i = begin * kLanes; i < end * kLanes; i += kLanes) at(totals + i) += at(sums + i);
    }
  });
  each_weight(conv, threads, [=](int64_t index, uint64_t out, uint64_t in, int64_t tap) {
    weight_gradient[index] = totals[(tap * conv.in_channels + in) * outputs + out];
  });
  memcpy(bias_gradient, totals + terms * outputs, outputs * sizeof(float));
}
