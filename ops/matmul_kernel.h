// A matmul that hands its result to a row program, a block at a time, while that is in the first cache. Part of rows.cpp.
//
// A section of the right operand is packed into panels that stay in the second cache, and all rows of the left one pass
// by it. Meanwhile, the innermost loop prefetches what comes next. Each element's terms are summed in an order that
// follows from their number alone, whatever the threads and the instruction set.

constexpr int kTileRows = kLanes / 2;  // With three vectors to a row, a tile takes three quarters of the registers.
constexpr int kFewRows = 3;  // The fewest that keep the multipliers busy.
constexpr int kPanelWidth = 3 * kLanes;
constexpr int kBandRows = 48;  // A transposed left operand is packed so many rows at a time.
constexpr int kSectionColumns = 384, kSectionTerms = 416, kSectionRows = 1056;  // At most. The panels take 624 KiB.

// Part of an operand, as `count` rows of the left one or columns of the right one. One of the two strides is 1.
struct Strip {
  const float* start;
  int64_t count, terms, stride, term_stride;

  Strip part(int64_t first, int64_t most) const {
    return {start + first * stride, least(most, count - first), terms, stride, term_stride};
  }
};

// A strip as runs of neighbours in memory, to be prefetched in even shares.
struct Runs {
  const float* next;
  int64_t left, length, stride, per_share;

  Runs(const Strip& strip, int64_t shares) : next(strip.start) {
    const bool along_terms = strip.term_stride == 1;
    left = along_terms ? strip.count : strip.terms;
    length = along_terms ? strip.terms : strip.count;
    stride = along_terms ? strip.stride : strip.term_stride;
    per_share = divide_up(left, shares);
  }
};

// Pairs of cache lines to fetch while a block is multiplied.
struct Prefetches {
  static constexpr int kMost = 1024, kFloats = 32, kAtOnce = kLanes / 2;
  const float* pairs[kMost + kAtOnce];

  // Each of these adds to a list of `count`, and gives its new length.
  IPU_INLINE int add(int count, const float* start, int64_t floats) {
    typedef uint64_t Addresses __attribute__((vector_size(8 * kAtOnce), aligned(8)));
    static const uint64_t kOffsets[] = {0, 128, 256, 384, 512, 640, 768, 896};
    const int end = least(count + uint64_t(floats + kFloats - 1) / kFloats, kMost);
    Addresses next = *reinterpret_cast<const Addresses*>(kOffsets) + reinterpret_cast<uint64_t>(start);
    for (; count < end; count += kAtOnce, next += kAtOnce * 128) *reinterpret_cast<Addresses*>(pairs + count) = next;
    return end;
  }

  IPU_INLINE int add_share(int count, Runs& runs) {
    const int64_t taken = least(runs.per_share, runs.left);
    for (int64_t run = 0; run < taken; ++run) count = add(count, runs.next + run * runs.stride, runs.length);
    runs.next += taken * runs.stride, runs.left -= taken;
    return count;
  }
};

// Writes panels of Width values for each term, padded with zeros to whole vectors.
template <int Width>
static void pack(const Strip& strip, float* panels) {
  const int64_t terms = strip.terms, count = strip.count;
  if (strip.stride == 1) {
    const int64_t whole = count / Width * Width, term_stride = strip.term_stride;
    const float* from = strip.start;
    for (int64_t term = 0; term < terms; ++term, from += term_stride) {
      float* to = panels + term * Width;
      for (int64_t first = 0; first < whole; first += Width, to += Width * terms) {
        IPU_UNROLL for (int v = 0; v < Width; v += kLanes) {
          at(to + v) = at(from + first + v);
          __builtin_prefetch(to + v + 2 * Width);
          __builtin_prefetch(from + first + v + 2 * term_stride);
        }
      }
      IPU_UNROLL for (int v = 0; v < Width; v += kLanes) {
        if (whole + v < count) at(to + v) = Floats(load_first(from + whole + v, least(kLanes, count - whole - v)));
      }
    }
    return;
  }
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t present = least(kLanes, count - first), stride = strip.stride;
    const float* from = strip.start + first * stride;
    float* to = panels + first / Width * Width * terms + first % Width;
    int64_t term = 0;
    Floats square[kLanes];
    for (; present == kLanes && term + kLanes <= terms; term += kLanes) {
      IPU_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = at(from + i * stride + term);
      transpose(square);
      IPU_UNROLL for (int i = 0; i < kLanes; ++i) {
        at(to + (term + i) * Width) = square[i];
        __builtin_prefetch(to + (term + i + kLanes) * Width);
        __builtin_prefetch(from + i * stride + term + 2 * kLanes);
      }
    }
    for (; term < terms; term += kLanes) {
      const int length = least(kLanes, terms - term);
      Floats edge[kLanes] = {};
      for (int i = 0; i < present; ++i) edge[i] = Floats(load_first(from + i * stride + term, length));
      transpose(edge);
      for (int i = 0; i < length; ++i) at(to + (term + i) * Width) = edge[i];
    }
  }
}

// Steps through the prefetches in fixed point, so that they are spread evenly over a block's tiles.
struct Pace {
  const float* const* pairs;
  uint32_t place, step;
};

// Left to itself, the compiler moves the sums between registers, which costs as much as multiplying.
IPU_INLINE void add_product(Floats& sum, Floats a, Floats b) { asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }

// The left operand's rows are `row_stride` apart, or else Packed.
template <int Vectors, bool Packed, int Rows = kTileRows>
__attribute__((noinline)) void multiply_tile(const float* left, int64_t row_stride, int64_t terms, const float* panel,
                                             float* to, int64_t to_stride, bool add, Pace& pace) {
  constexpr int kStep = (Packed ? kLanes : 1) * sizeof(float);
  Floats sums[Rows][Vectors] = {};
  // Two pointers and two offsets reach all the rows, which leaves the loop enough registers.
  const char* upper = reinterpret_cast<const char*>(left);
  int64_t one = (Packed ? 1 : row_stride) * sizeof(float), three = 3 * one;
  const char* lower = upper + 4 * one;
  const auto take_terms = [&](int count) __attribute__((always_inline)) {
    if (!Packed) asm("" : "+r"(upper), "+r"(lower), "+r"(one), "+r"(three));
    IPU_UNROLL for (int k = 0; k < count; ++k) {
      Floats right[Vectors];
      IPU_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = at(panel + k * kPanelWidth + v * kLanes);
      IPU_UNROLL for (int r = 0; r < Rows; ++r) {
        const char* row = Packed ? upper + r * one : (r < 4 ? upper : lower) + (r % 4 == 3 ? three : r % 4 * one);
        const Floats value = spread(*reinterpret_cast<const float*>(row + k * kStep));
        IPU_UNROLL for (int v = 0; v < Vectors; ++v) add_product(sums[r][v], value, right[v]);
      }
    }
    upper += count * kStep, lower += count * kStep, panel += count * kPanelWidth;
  };
  const float* const* pairs = pace.pairs;
  uint64_t place = pace.place;
  const uint64_t step = pace.step;
  for (const float* end = panel + (terms & -4) * kPanelWidth; panel != end; place += step) {
    const float* pair = pairs[place >> 16];
    __builtin_prefetch(pair, 0, 2);
    __builtin_prefetch(pair + 16, 0, 2);
    take_terms(4);
  }
  for (int k = terms & 3; k > 0; --k) take_terms(1);
  pace.place = place;
  if (add) {
    IPU_UNROLL for (int r = 0; r < Rows; ++r) {
      IPU_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += at(to + r * to_stride + v * kLanes);
    }
  }
  IPU_UNROLL for (int r = 0; r < Rows; ++r) {
    IPU_UNROLL for (int v = 0; v < Vectors; ++v) at(to + r * to_stride + v * kLanes) = sums[r][v];
  }
}

constexpr decltype(&multiply_tile<1, false>) kTiles[3][3] = {
    {multiply_tile<1, false>, multiply_tile<2, false>, multiply_tile<3, false>},
    {multiply_tile<1, true>, multiply_tile<2, true>, multiply_tile<3, true>},
    // For the last few rows.
    {multiply_tile<1, true, kFewRows>, multiply_tile<2, true, kFewRows>, multiply_tile<3, true, kFewRows>},
};

// The work between two packings of the right operand.
struct Section {
  int64_t first_row, first_column;  // Rows are counted through all the matrices of a batch.
  Strip left, right;
  bool is_first, is_last;  // Among those that sum to the same elements.
};

// One thread's share of a matmul.
class Multiplier {
 public:
  static constexpr int64_t kWidest = 528;  // A whole row, in whole panels.
  static constexpr int64_t kPanelFloats = kWidest * kSectionTerms, kBandFloats = kBandRows * kSectionTerms;
  static constexpr int64_t kFloats = kPanelFloats + kBandFloats + kSectionRows * kWidest;

  Multiplier(const Program& program, Runner& runner, float* space)
      : program_(program), runner_(runner), panels_(space), band_(panels_ + kPanelFloats), sums_(band_ + kBandFloats) {}

  void multiply(const float* left, const float* right, Range matrices, Range rows, Range columns) {
    const Product& product = program_.product;
    const int64_t most_columns = program_.needs_whole_rows ? program_.columns : even_size(columns.size(), kSectionColumns, 48);
    const int64_t most_terms = even_size(product.terms, kSectionTerms, 16);
    // Only sums that wait for a later section limit the rows.
    const int64_t most_rows = most_terms < product.terms ? even_size(rows.size(), kSectionRows, kBandRows) : rows.size();
    Section waiting = {};
    for (int64_t matrix = matrices.begin; matrix < matrices.end; ++matrix) {
      const int64_t outer = matrix / product.inner_batch, inner = matrix % product.inner_batch;
      for (int64_t row = rows.begin; row < rows.end; row += most_rows) {
        for (int64_t column = columns.begin; column < columns.end; column += most_columns) {
          for (int64_t term = 0; term < product.terms; term += most_terms) {
            const int64_t terms = least(most_terms, product.terms - term);
            const auto strip = [&](const float* data, const Matrices& m, int64_t first, int64_t count) {
              const int64_t offset = outer * m.outer_stride + inner * m.inner_stride + term * m.term_stride;
              return Strip{data + offset + first * m.stride, count, terms, m.stride, m.term_stride};
            };
            const Section section = {matrix * product.rows + row, column,
                                     strip(left, product.left, row, least(most_rows, rows.end - row)),
                                     strip(right, product.right, column, least(most_columns, columns.end - column)),
                                     term == 0, term + terms == product.terms};
            if (waiting.left.start) run(waiting, section);
            waiting = section;
          }
        }
      }
    }
    if (waiting.left.start) run(waiting, Section{});
  }

 private:
  // The size, in multiples of `unit`, that cuts `count` into the fewest and most even parts of at most `most`.
  static int64_t even_size(int64_t count, int64_t most, int64_t unit) {
    return count ? divide_up(divide_up(count, divide_up(count, most)), unit) * unit : unit;
  }

  void run(const Section& section, const Section& next) {
    const int64_t rows = section.left.count, columns = section.right.count, terms = section.left.terms;
    const int64_t width = divide_up(columns, kLanes) * kLanes, block_rows = width <= 64 ? 24 : width <= 128 ? 16 : 8;
    const bool is_whole_sum = section.is_first && section.is_last;
    // A large section that was fetched too early would be pushed out of the cache before it is packed.
    const int64_t patient_rows = columns * terms > kPanelFloats / 4 ? rows * 2 / 3 : 0;
    Runs next_right(next.right, divide_up(rows - patient_rows, block_rows));
    pack<kPanelWidth>(section.right, panels_);
    for (int64_t band_row = 0; band_row < rows; band_row += kBandRows) {
      const Strip band = section.left.part(band_row, kBandRows);
      const bool is_packed = band.term_stride != 1 || band.count % kTileRows;
      if (is_packed) pack<kLanes>(band, band_);
      const bool is_last_band = band_row + kBandRows >= rows;
      Runs next_band(is_last_band ? next.left.part(0, kBandRows) : section.left.part(band_row + kBandRows, kBandRows),
                     divide_up(band.count, block_rows));
      for (int64_t in_band = 0; in_band < band.count; in_band += block_rows) {
        const int64_t row = band_row + in_band, count = least(block_rows, band.count - in_band);
        float* sums = sums_ + (is_whole_sum ? 0 : row * width);
        ahead_.pairs[0] = sums;  // So that there is always one.
        int wanted = 0;
        if (section.is_last) {
          runner_.place(section.first_row + row, count, section.first_column, columns, sums, width);
          runner_.each_cold_row([&](const float* start) { wanted = ahead_.add(wanted, start, columns); });
        }
        wanted = ahead_.add_share(wanted, next_band);
        if (!is_whole_sum && row + count < rows) wanted = ahead_.add(wanted, sums + count * width, count * width);
        if (row + count > patient_rows) wanted = ahead_.add_share(wanted, next_right);

        const uint32_t turns = divide_up(count, kTileRows) * divide_up(columns, kPanelWidth) * (terms / 4);
        Pace pace = {ahead_.pairs, 0, turns ? uint32_t(least(wanted, turns) << 16) / turns : 0};
        for (int64_t column = 0; column < columns; column += kPanelWidth) {
          const int vectors = least(3, (width - column) / kLanes);
          for (int64_t first = in_band; first < in_band + count; first += kTileRows) {
            const auto multiply = kTiles[is_packed + (band.count - first <= kFewRows)][vectors - 1];
            const float* left = is_packed ? band_ + (first & -kLanes) * terms + first % kLanes : band.part(first, 0).start;
            multiply(left, band.stride, terms, panels_ + column * terms, sums + (first - in_band) * width + column, width,
                     !section.is_first, pace);
          }
        }
        if (section.is_last) runner_.run();
      }
    }
  }

  const Program& program_;
  Runner& runner_;
  float *panels_, *band_, *sums_;
  Prefetches ahead_;
};
