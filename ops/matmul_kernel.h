// A matmul that hands its result to a row program, a block at a time, while that is in the first cache. Part of rows.cpp.
//
// A section of the right operand is packed into panels that stay in the second cache, and all rows of the left one pass
// by it. Meanwhile, the innermost loop prefetches what comes next, which is most of the gain over a library's matmul.
// Each element's terms are summed in an order that follows from the shapes alone, whatever the number of threads.

constexpr int kTileRows = kLanes / 2;  // With three vectors to a row, a tile takes three quarters of the registers.
constexpr int kPanelWidth = 3 * kLanes;
constexpr int kBandRows = 48;  // A transposed left operand is packed so many rows at a time.
static int kSectionColumns = 240;
static int kSectionTerms = 384;
static int kSectionRows = 1032;
static int kMode = 0;
IPU_ENTRY void ipu_tune(int a,int b,int c,int d){kSectionColumns=a;kSectionTerms=b;kSectionRows=c;kMode=d;}
constexpr int kLine = 16;  // Floats in a cache line.

// Part of an operand, as `count` rows of the left one or columns of the right one. One of the two strides is 1.
struct Strip {
  const float* start;
  int64_t count, terms, stride, term_stride;

  Strip part(int64_t first, int64_t most) const {
    return {start + first * stride, least(most, count - first), terms, stride, term_stride};
  }
};

// Cache lines to fetch while a block is multiplied.
struct Prefetches {
  static constexpr int kMost = 2048;
  int count;
  const float* lines[kMost + kLanes / 2];  // Whole vectors of addresses are written.

  IPU_INLINE void add(const float* start, int64_t floats) {
    typedef uint64_t Addresses __attribute__((vector_size(4 * kLanes), aligned(8)));
    const int64_t added = least(uint64_t(floats + kLine - 1) / kLine, kMost - count);
    static const uint64_t kOffsets[] = {0, 64, 128, 192, 256, 320, 384, 448};
    Addresses next = *reinterpret_cast<const Addresses*>(kOffsets) + reinterpret_cast<uint64_t>(start);
    for (int64_t i = 0; i < added; i += kLanes / 2, next += kLanes / 2 * 64) {
      *reinterpret_cast<Addresses*>(lines + count + i) = next;
    }
    count += added;
  }

  // One of `shares` even shares of the strip.
  void add(const Strip& strip, int64_t share, int64_t shares) {
    const bool along_terms = strip.term_stride == 1;
    const int64_t runs = along_terms ? strip.count : strip.terms, each = divide_up(runs, shares);
    for (int64_t run = share * each; run < least(runs, (share + 1) * each); ++run) {
      add(strip.start + run * (along_terms ? strip.stride : strip.term_stride), along_terms ? strip.terms : strip.count);
    }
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
        IPU_UNROLL for (int v = 0; v < Width; v += kLanes) at(to + v) = at(from + first + v);
      }
      for (int v = 0; whole + v < count; v += kLanes) {
        at(to + v) = Floats(load_first(from + whole + v, least(kLanes, count - whole - v)));
      }
    }
    return;
  }
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t present = least(kLanes, count - first), stride = strip.stride;
    const float* from = strip.start + first * stride;
    float* to = panels + first / Width * Width * terms + first % Width;
    each_piece(terms, [&] IPU_VISIT(p) {
      Floats square[kLanes];
      IPU_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = i < present ? p.read(from + i * stride) : Floats{};
      transpose(square);
      IPU_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (p.column + i < terms) at(to + (p.column + i) * Width) = square[i];
      }
    });
  }
}

// Steps through a list of lines in fixed point, so that they are spread evenly over a block's tiles.
struct Pace {
  const float* const* lines;
  uint32_t place, step;
};

// Left to itself, the compiler moves the sums between registers, which costs as much as multiplying.
IPU_INLINE void add_product(Floats& sum, Floats a, Floats b) { asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }

template <int Vectors>
__attribute__((noinline)) void multiply_tile(const Strip& left, const float* panel, float* to, int64_t to_stride,
                                             bool add, Pace& pace) {
  Floats sums[kTileRows][Vectors] = {};
  // Two pointers and two offsets reach all the rows, which leaves the loop enough registers.
  const char* upper = reinterpret_cast<const char*>(left.start);
  int64_t one = left.stride * sizeof(float), three = 3 * one;
  const char* lower = upper + 4 * one;
  const int64_t step = left.term_stride * sizeof(float);
  const auto take_term = [&]() __attribute__((always_inline)) {
    asm("" : "+r"(upper), "+r"(lower), "+r"(one), "+r"(three));
    Floats right[Vectors];
    IPU_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = at(panel + v * kLanes);
    IPU_UNROLL for (int r = 0; r < kTileRows; ++r) {
      const char* row = (r < 4 ? upper : lower) + (r % 4 == 3 ? three : r % 4 * one);
      const Floats value = spread(*reinterpret_cast<const float*>(row));
      IPU_UNROLL for (int v = 0; v < Vectors; ++v) add_product(sums[r][v], value, right[v]);
    }
    upper += step, lower += step, panel += kPanelWidth;
  };
  const float* const* lines = pace.lines;
  uint32_t place = pace.place;
  const uint32_t pace_step = pace.step;
  for (int64_t pairs = left.terms / 2; pairs > 0; --pairs, place += pace_step) {
    __builtin_prefetch(lines[place >> 16], 0, 2);
    take_term();
    take_term();
  }
  if (left.terms % 2) take_term();
  pace.place = place;
  IPU_UNROLL for (int r = 0; r < kTileRows; ++r) {
    IPU_UNROLL for (int v = 0; v < Vectors; ++v) {
      Floats& result = at(to + r * to_stride + v * kLanes);
      result = add ? result + sums[r][v] : sums[r][v];
    }
  }
}

// The work between two packings of the right operand.
struct Section {
  int64_t first_row, first_column;  // Rows are counted through all the matrices of a batch.
  Strip left, right;
  bool is_first, is_last;  // Among those that sum to the same elements.
};

// One thread's share of a matmul.
class Multiplier {
 public:
  static int64_t space_needed() { return 1024 * 1032 + kBandRows * 1024 + (1032 + 48) * 528; }

  Multiplier(const Program& program, Runner& runner, float* space)
      : program_(program), runner_(runner), panels_(space), band_(panels_ + 1024 * 1032), sums_(band_ + kBandRows * 1024) {}

  void multiply(const float* left, const float* right, Range matrices, Range rows, Range columns) {
    const Product& product = program_.product;
    const int64_t most_columns = program_.needs_whole_rows ? program_.columns : even_size(columns.size(), kSectionColumns, 48);
    const int64_t most_terms = even_size(product.terms, kSectionTerms, 16);
    const int64_t most_rows = even_size(rows.size(), kSectionRows, kBandRows);
    Section waiting = {};
    for (int64_t matrix = matrices.begin; matrix < matrices.end; ++matrix) {
      for (int64_t row = rows.begin; row < rows.end; row += most_rows) {
        for (int64_t column = columns.begin; column < columns.end; column += most_columns) {
          for (int64_t term = 0; term < product.terms; term += most_terms) {
            const int64_t terms = least(most_terms, product.terms - term);
            const auto strip = [&](const float* data, const Matrices& m, int64_t first, int64_t count) {
              const int64_t offset = matrix / product.inner_batch * m.outer_stride + matrix % product.inner_batch * m.inner_stride;
              return Strip{data + offset + first * m.stride + term * m.term_stride, count, terms, m.stride, m.term_stride};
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
    if (waiting.left.start) run(waiting, waiting);
  }

 private:
  // The size, in multiples of `unit`, that cuts `count` into the fewest and most even parts of at most `most`.
  static int64_t even_size(int64_t count, int64_t most, int64_t unit) {
    return count ? divide_up(divide_up(count, divide_up(count, most)), unit) * unit : unit;
  }

  void run(const Section& section, const Section& next) {
    const int64_t rows = section.left.count, columns = section.right.count, terms = section.left.terms;
    const int64_t blocks = divide_up(rows, kBlockRows), width = divide_up(columns, kLanes) * kLanes;
    const bool is_whole_sum = section.is_first && section.is_last;
    pack<kPanelWidth>(section.right, panels_);
    for (int64_t band_row = 0; band_row < rows; band_row += kBandRows) {
      const Strip band = section.left.part(band_row, kBandRows);
      const bool is_packed = band.term_stride != 1 || band.count % kTileRows;
      if (is_packed) pack<kLanes>(band, band_);
      const Strip next_band = band_row + kBandRows < rows ? section.left.part(band_row + kBandRows, kBandRows)
                                                          : next.left.part(0, kBandRows);
      for (int64_t in_band = 0; in_band < band.count; in_band += kBlockRows) {
        const int64_t row = band_row + in_band, count = least(kBlockRows, band.count - in_band);
        float* sums = sums_ + (is_whole_sum ? 0 : row * width);
        ahead_.count = 0;
        ahead_.add(sums, 1);  // So that the list is never empty.
        if (section.is_last) {
          runner_.place(section.first_row + row, count, section.first_column, columns, sums, width);
          if (!(kMode & 1)) runner_.each_cold_row([&](const float* start) { ahead_.add(start, columns); });
        }
        if (!(kMode & 2)) if (!is_whole_sum && row + kBlockRows < rows) ahead_.add(sums + kBlockRows * width, kBlockRows * width);
        if (!(kMode & 4)) ahead_.add(next_band, in_band / kBlockRows, divide_up(band.count, kBlockRows));
        if (!(kMode & 8)) if (&next != &section) ahead_.add(next.right, row / kBlockRows, blocks);

        const int64_t turns = divide_up(count, kTileRows) * divide_up(columns, kPanelWidth) * (terms / 2);
        Pace pace = {ahead_.lines, 0, uint32_t(turns ? (least(ahead_.count, turns) << 16) / turns : 0)};
        for (int64_t column = 0; column < columns; column += kPanelWidth) {
          const int64_t vectors = least(3, (width - column) / kLanes);
          const auto multiply = vectors == 3 ? multiply_tile<3> : vectors == 2 ? multiply_tile<2> : multiply_tile<1>;
          for (int64_t first = in_band; first < in_band + count; first += kTileRows) {
            const Strip packed = {band_ + first / kLanes * kLanes * terms + first % kLanes, kTileRows, terms, 1, kLanes};
            multiply(is_packed ? packed : band.part(first, kTileRows), panels_ + column * terms,
                     sums + (first - in_band) * width + column, width, !section.is_first, pace);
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
