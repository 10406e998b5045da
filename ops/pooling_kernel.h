// Max pooling without padding or dilation. Part of layers.cpp.

struct Pooling {
  int64_t images, channels, height, width, out_height, out_width, window_height, window_width, stride_y, stride_x;

  // Calls visit(offset in the input, offset in the output) for each window of an image, a vector at a time.
  template <class Visit>
  IPU_INLINE void each_window(int64_t image, const Visit& visit) const {
    int64_t out = image * out_height * out_width * channels;
    for (int64_t y = 0; y < out_height; ++y) {
      for (int64_t x = 0; x < out_width; ++x) {
        const int64_t corner = ((image * height + y * stride_y) * width + x * stride_x) * channels;
        for (int64_t c = 0; c < channels; c += kLanes, out += kLanes) visit(corner + c, out);
      }
    }
  }

  // Calls visit(offset from the window's corner, number in the window).
  template <class Visit>
  IPU_INLINE void each_place(const Visit& visit) const {
    Ints number = {};
    for (int64_t y = 0; y < window_height; ++y) {
      for (int64_t x = 0; x < window_width; ++x, number += 1) visit((y * width + x) * channels, number);
    }
  }
};

// As in torch, the first of equal values is chosen, and the last NaN.
IPU_ENTRY void ipu_max_pool(const Pooling* pooling, const float* x, float* maxima, int32_t* choices, int threads) {
  share(threads, pooling->images, [=](int, int64_t begin, int64_t end) {
    const Pooling pool = *pooling;
    for (int64_t image = begin; image < end; ++image) {
      pool.each_window(image, [&](int64_t corner, int64_t out) {
        Floats best = at(x + corner);
        Ints choice = {};
        pool.each_place([&](int64_t offset, Ints number) {
          const Floats value = at(x + corner + offset);
          const Ints better = (value > best) | (value != value);
          best = better ? value : best;
          choice = better ? number : choice;
        });
        at(maxima + out) = best;
        *reinterpret_cast<Ints*>(choices + out) = choice;
      });
    }
  });
}

IPU_ENTRY void ipu_max_pool_gradient(const Pooling* pooling, const float* gradient, const int32_t* choices,
                                     float* result, int threads) {
  share(threads, pooling->images, [=](int, int64_t begin, int64_t end) {
    const Pooling pool = *pooling;
    const int64_t size = pool.height * pool.width * pool.channels;
    for (int64_t image = begin; image < end; ++image) {
      clear(result + image * size, size);
      pool.each_window(image, [&](int64_t corner, int64_t out) {
        const Floats value = at(gradient + out);
        const Ints choice = *reinterpret_cast<const Ints*>(choices + out);
        float* window = result + corner;
        pool.each_place([&](int64_t offset, Ints number) { at(window + offset) += choice == number ? value : Floats{}; });
      });
    }
  });
}
