// The steps of a row program, each on one block of rows. Part of rows.cpp.

// Where a few rows of each slot are. A slot with one number for each row has that at index 0.
struct Block {
  int64_t first_row, first_column, columns;
  int rows;
  float* slots[kMostSlots][kBlockRows];
};

// to = function(a, b), for each element.
template <class Function>
IPU_INLINE void each_element(const Step& step, const Block& block, const Function& function) {
  const int64_t columns = block.columns;
  for (int r = 0; r < block.rows; ++r) {
    const float *a = block.slots[step.a][r], *b = block.slots[step.b][r];
    float* to = block.slots[step.to][r];
    each_piece(columns, [&] IPU_VISIT(p) { p.write(to, function(p.read(a), p.read(b))); });
  }
}

// Calls visit(number of the row, to, a, b).
template <class Visit>
IPU_INLINE void each_row(const Step& step, const Block& block, const Visit& visit) {
  for (int r = 0; r < block.rows; ++r) visit(r, block.slots[step.to][r], block.slots[step.a][r], block.slots[step.b][r]);
}

#define IPU_ROW (int r, float* to, const float* a, const float* b) __attribute__((always_inline))

// Steps that reduce a row go over the whole block once for each phase, so that the rows' latencies overlap.
static void find_highest(const Step& step, const Block& block, float* most) {
  const int64_t columns = block.columns;
  each_row(step, block, [&] IPU_ROW {
    Floats found = spread(-INFINITY);
    each_piece(columns, [&] IPU_VISIT(p) {
      const Floats values = p.padded(p.read(a), -INFINITY);
      found = values > found ? values : found;  // A NaN is passed over here, and spoils the sum instead.
    });
    most[r] = highest(found);
  });
}

// The safe one gives zeros, not NaN, for a row that is all masked.
static void softmax(const Step& step, const Block& block, bool safe) {
  const int64_t columns = block.columns;
  float most[kBlockRows], sums[kBlockRows];
  find_highest(step, block, most);
  each_row(step, block, [&] IPU_ROW {
    const float shift = safe && most[r] == -INFINITY ? 0 : most[r];
    Floats sum = {};
    each_piece(columns, [&] IPU_VISIT(p) {
      const Floats values = exponential(p.read(a) - shift);
      p.write(to, values);
      sum += p.padded(values, 0);
    });
    sums[r] = total(sum);
  });
  each_row(step, block, [&] IPU_ROW {
    const float scale = sums[r] == 0 ? 0 : 1 / sums[r];
    each_piece(columns, [&] IPU_VISIT(p) { p.write(to, p.read(to) * scale); });
  });
}

static void log_softmax(const Step& step, const Block& block) {
  const int64_t columns = block.columns;
  float most[kBlockRows];
  find_highest(step, block, most);
  each_row(step, block, [&] IPU_ROW {
    const float shift = most[r];
    Floats sum = {};
    each_piece(columns, [&] IPU_VISIT(p) { sum += p.padded(exponential(p.read(a) - shift), 0); });
    const float log = logf(total(sum));
    each_piece(columns, [&] IPU_VISIT(p) { p.write(to, p.read(a) - shift - log); });
  });
}

// The sums of a, and of a * b.
static void find_sums(const Step& step, const Block& block, float* sums, float* dots) {
  const int64_t columns = block.columns;
  each_row(step, block, [&] IPU_ROW {
    Floats sum = {}, dot = {};
    each_piece(columns, [&] IPU_VISIT(p) {
      sum += p.read(a);
      dot += p.read(a) * p.read(b);
    });
    sums[r] = total(sum);
    dots[r] = total(dot);
  });
}

// In these three, a is the result's gradient, and b the result.
static void softmax_gradient(const Step& step, const Block& block) {
  const int64_t columns = block.columns;
  float sums[kBlockRows], dots[kBlockRows];
  find_sums(step, block, sums, dots);
  each_row(step, block, [&] IPU_ROW {
    const float dot = dots[r];
    each_piece(columns, [&] IPU_VISIT(p) { p.write(to, (p.read(a) - dot) * p.read(b)); });
  });
}

static void log_softmax_gradient(const Step& step, const Block& block) {
  const int64_t columns = block.columns;
  each_row(step, block, [&] IPU_ROW {
    Floats sums = {};
    each_piece(columns, [&] IPU_VISIT(p) { sums += p.read(a); });
    const float sum = total(sums);
    each_piece(columns, [&] IPU_VISIT(p) { p.write(to, p.read(a) - exponential(p.read(b)) * sum); });
  });
}

static void normalise_gradient(const Step& step, const Block& block) {
  const int64_t columns = block.columns;
  float sums[kBlockRows], dots[kBlockRows];
  find_sums(step, block, sums, dots);
  each_row(step, block, [&] IPU_ROW {
    const float mean = sums[r] / columns, slope = dots[r] / columns, inverse_deviation = *block.slots[step.c][r];
    each_piece(columns, [&] IPU_VISIT(p) { p.write(to, (p.read(a) - mean - p.read(b) * slope) * inverse_deviation); });
  });
}

// Writes each row's mean to b, and the inverse of its deviation to c.
static void moments(const Step& step, const Block& block) {
  const int64_t columns = block.columns;
  each_row(step, block, [&] IPU_ROW {
    // Measured from the first value, a row that is constant has exactly that for its mean.
    const float origin = a[0];
    Floats sum = {};
    each_piece(columns, [&] IPU_VISIT(p) { sum += p.padded(p.read(a) - origin, 0); });
    *block.slots[step.b][r] = origin + total(sum) / columns;
  });
  each_row(step, block, [&] IPU_ROW {
    const float mean = *b;
    Floats sum = {};
    each_piece(columns, [&] IPU_VISIT(p) {
      const Floats distance = p.padded(p.read(a) - mean, 0);
      sum += distance * distance;
    });
    *block.slots[step.c][r] = 1 / sqrtf(total(sum) / columns + step.scalar);
  });
}

static void normalise(const Step& step, const Block& block) {
  const int64_t columns = block.columns;
  each_row(step, block, [&] IPU_ROW {
    const float mean = *b, inverse_deviation = *block.slots[step.c][r];
    each_piece(columns, [&] IPU_VISIT(p) { p.write(to, (p.read(a) - mean) * inverse_deviation); });
  });
}

// Each row has its number in a, at the column in b, and zeros elsewhere.
static void one_hot(const Step& step, const Block& block) {
  each_row(step, block, [&] IPU_ROW {
    const float column = *b - block.first_column, value = *a;
    clear(to, block.columns);
    if (column >= 0 && column < block.columns) to[int64_t(column)] = value;
  });
}

// Rows whose destinations are neighbours are transposed together.
static void copy_by_columns(const Step& step, const Block& block, int64_t stride) {
  float *const *from = block.slots[step.a], *const *to = block.slots[step.to];
  for (int r = 0, count; r < block.rows; r += count) {
    for (count = 1; count < kLanes && r + count < block.rows && to[r + count] == to[r] + count;) ++count;
    for (int64_t column = 0; column < block.columns; column += kLanes) {
      const int length = least(kLanes, block.columns - column);
      Floats square[kLanes] = {};
      for (int i = 0; i < count; ++i) square[i] = Floats(load_first(from[r + i] + column, length));
      transpose(square);
      for (int i = 0; i < length; ++i) store_first(to[r] + (column + i) * stride, Bits(square[i]), count);
    }
  }
}

// Blocks are summed in float32, and their sums in float64, so that a long column loses nothing.
static void sum_columns(const Step& step, const Block& block, double* sums) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes), aligned(8)));
  each_piece(block.columns, [&] IPU_VISIT(p) {
    Floats sum = {};
    for (int r = 0; r < block.rows; ++r) sum += p.read(block.slots[step.a][r]);
    *reinterpret_cast<Doubles*>(sums + block.first_column + p.column) += __builtin_convertvector(sum, Doubles);
  });
}

static const struct alignas(64) Neighbours : CounterTable<512> {
  static constexpr int kSize = 512;
  Neighbours() {
    for (int i = 0; i < kSize; ++i) set(i, advance_by(i));
  }
} neighbours;

// `first` has the counters of the tensor's first element, and `width` is its whole row. Half makes the grid a constant.
template <bool Stochastic, bool Half>
static void round_rows(const Step& step, const Block& block, Counters first, int64_t width, LaneTally& counts) {
  const IpuGrid grid = Half ? kHalf : *step.grid;  // Copies, which no store can change.
  LaneTally lanes = {true, false, counts.saturated, counts.flushed, counts.large, counts.nan};
  const int64_t columns = block.columns;
  float *const *from = block.slots[step.a], *const *to = block.slots[step.to];
  const bool is_numbered = step.b != step.a;
  for (int r = 0, end; r < block.rows; r = end) {
    // Whole rows that are neighbours in memory make one run.
    for (end = r + 1; end < block.rows && columns == width && !is_numbered; ++end) {
      if (from[end] != from[end - 1] + width || to[end] != to[end - 1] + width) break;
    }
    const int64_t row = is_numbered ? int64_t(*block.slots[step.b][r]) : block.first_row + r;
    const int64_t start = row * width + block.first_column, length = (end - r) * columns;
    for (int64_t done = 0; done < length; done += Neighbours::kSize) {
      round_run<Stochastic>(from[r] + done, to[r] + done, least(length - done, Neighbours::kSize), neighbours,
                            first + advance_by(start + done), grid, lanes);
    }
  }
  counts = lanes;
}

// The steps that need no more than the block.
static void run_step(const Step& step, const Block& block) {
  const float s = step.scalar;
#define IPU_ELEMENTS(result) \
  return each_element(step, block, [s](Floats a, Floats b) __attribute__((always_inline)) { return Floats(result); })
#define IPU_GATED(op, gate)               \
  case op: IPU_ELEMENTS(a * gate(a).value); \
  case op##Gradient: IPU_ELEMENTS(a * (gate(b).value + b * gate(b).slope))
  switch (step.op) {
    case kCopy: IPU_ELEMENTS(a);
    case kAdd: IPU_ELEMENTS(a + b);
    case kSubtract: IPU_ELEMENTS(a - b);
    case kMultiply: IPU_ELEMENTS(a * b);
    case kDivide: IPU_ELEMENTS(a / b);
    case kAddScalar: IPU_ELEMENTS(a + s);
    case kMultiplyScalar: IPU_ELEMENTS(a * s);
    case kDivideScalar: IPU_ELEMENTS(a / s);
    case kFill: IPU_ELEMENTS(b != 0.0f ? spread(s) : a);
    case kRelu: IPU_ELEMENTS(a < 0.0f ? Floats{} : a);
    case kKeepAbove: IPU_ELEMENTS(b <= s ? Floats{} : a);
    case kRestoreBelow: IPU_ELEMENTS(b <= s ? b : a);
    IPU_GATED(kGelu, gelu_gate);
    IPU_GATED(kTanhGelu, tanh_gelu_gate);
    IPU_GATED(kSilu, silu_gate);
    case kSpread:
      return each_row(step, block, [&] IPU_ROW {
        const Floats values = spread(*a);
        each_piece(block.columns, [&] IPU_VISIT(p) { p.write(to, values); });
      });
    case kOneHot: return one_hot(step, block);
    case kSoftmax: return softmax(step, block, false);
    case kSafeSoftmax: return softmax(step, block, true);
    case kSoftmaxGradient: return softmax_gradient(step, block);
    case kLogSoftmax: return log_softmax(step, block);
    case kLogSoftmaxGradient: return log_softmax_gradient(step, block);
    case kMoments: return moments(step, block);
    case kNormalise: return normalise(step, block);
    case kNormaliseGradient: return normalise_gradient(step, block);
    default: __builtin_trap();
  }
}
