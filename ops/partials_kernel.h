// Products with half partials; ipu_core/numerics/partials.py states the model. Included once for each
// instruction set, after round_vectors.h.
//
// A task is a block of rows by one panel of 16 columns. For each chain it packs the panel's share of the
// right operand, then runs register tiles down the rows. Lanes are columns, so all paths sum in one order.
// A product of two halves is exact in float32, so fused multiply-adds change no bits either.

constexpr int kTileVectors = 8;
constexpr int kRowVectors = kPanelColumns / kLanes;
constexpr int kTileRows = kTileVectors / kRowVectors;
constexpr int kTileValues = kTileRows * kPanelColumns;

// Remembers what befell each output on its way, so that it is tallied once however often it is rounded.
struct History {
  enum : uint32_t { kFlushed = 1, kSaturated = 2 };
  bool wanted, nan_on_overflow;
  uint32_t* flags;

  IPU_INLINE void mark(int vector, Ints lanes, uint32_t flag) {
    store(flags + vector * kLanes, load(flags + vector * kLanes) | (Bits(lanes) & flag));
  }
  IPU_INLINE void note_flushed(int vector, Ints flushed) { mark(vector, flushed, kFlushed); }
  IPU_INLINE void note_large(int vector, Ints saturated, Ints, Ints) { mark(vector, saturated, kSaturated); }
};

// One task's share of the output. The arrays are [row][column], padded to whole tiles with copies of the last
// row and columns of zeros.
struct Block {
  const IpuAxisEntry *batch, *rows, *columns;
  int row_count, column_count;
  alignas(64) float totals[kBlockRows * kPanelColumns];
  alignas(64) CounterTable<kBlockRows * kPanelColumns> counters;
  alignas(64) uint32_t flags[kBlockRows * kPanelColumns];
};

struct Chain {
  const IpuPass* passes;
  int pass_count;
  Counters starts[kChainPasses];
  alignas(64) float panel[kChainPasses * kPassTerms * kPanelColumns];
};

IPU_INLINE bool columns_are_adjacent(const Block& block, int64_t IpuAxisEntry::*offset) {
  bool adjacent = block.column_count == kPanelColumns;
  for (int c = 1; adjacent && c < kPanelColumns; ++c) {
    adjacent = block.columns[c].*offset == block.columns[0].*offset + c;
  }
  return adjacent;
}

void clear_block(Block& block) {
  CounterTable<kPanelColumns> columns = {};
  for (int c = 0; c < block.column_count; ++c) columns.set(c, advance_by(block.columns[c].logical));
  const int padded_rows = int(divide_up(block.row_count, kTileRows)) * kTileRows;
  for (int r = 0; r < padded_rows; ++r) {
    const Counters row = advance_by(block.batch->logical + block.rows[least(r, block.row_count - 1)].logical);
    for (int c = 0; c < kPanelColumns; c += kLanes) {
      store(block.counters.odd + r * kPanelColumns + c, load(columns.odd + c) + row.odd);
      store(block.counters.other + r * kPanelColumns + c, load(columns.other + c) + row.other);
      store(block.totals + r * kPanelColumns + c, Bits{});
      store(block.flags + r * kPanelColumns + c, Bits{});
    }
  }
}

void pack_panel(const PartialsJob& job, const Block& block, Chain& chain) {
  const bool adjacent = columns_are_adjacent(block, &IpuAxisEntry::right);
  float* to = chain.panel;
  for (int p = 0; p < chain.pass_count; ++p) {
    const IpuTerm* terms = job.product->terms + chain.passes[p].first_term;
    for (int t = 0; t < chain.passes[p].term_count; ++t, to += kPanelColumns) {
      const float* from = job.right + block.batch->right + terms[t].right;
      for (int c = 0; c < kPanelColumns; c += kLanes) {
        store(to + c, adjacent ? load(from + block.columns[0].right + c) : Bits{});
      }
      if (adjacent) continue;
      for (int c = 0; c < block.column_count; ++c) to[c] = from[block.columns[c].right];
    }
  }
}

// Inlined, it would share registers with its caller, and spill the row pointers.
template <bool Stochastic>
__attribute__((noinline)) void run_chain(const PartialsJob& job, const Chain& chain, Block& block,
                                         int first_row) {
  const float* rows[kTileRows];
  IPU_UNROLL for (int r = 0; r < kTileRows; ++r) {
    rows[r] = job.left + block.batch->left + block.rows[least(first_row + r, block.row_count - 1)].left;
  }
  const int first = first_row * kPanelColumns;
  History history = {job.counted, job.nan_on_overflow, block.flags + first};
  alignas(64) float partials[kTileValues];
  IPU_UNROLL for (int i = 0; i < kTileValues; i += kLanes) store(partials + i, Bits{});

  const float* panel = chain.panel;
  for (int p = 0; p < chain.pass_count; ++p) {
    Floats sums[kTileVectors];
    IPU_UNROLL for (int i = 0; i < kTileVectors; ++i) sums[i] = Floats{};
    const IpuTerm* term = job.product->terms + chain.passes[p].first_term;
    for (const IpuTerm* end = term + chain.passes[p].term_count; term != end; ++term) {
      IPU_UNROLL for (int i = 0; i < kTileVectors; ++i) {
        sums[i] += rows[i / kRowVectors][term->left] * Floats(load(panel + i % kRowVectors * kLanes));
      }
      panel += kPanelColumns;
    }
    Bits values[kTileVectors];
    IPU_UNROLL for (int i = 0; i < kTileVectors; ++i) {
      values[i] = Bits(Floats(load(partials + i * kLanes)) + sums[i]);
    }
    const Stream stream(block.counters, first, chain.starts[p]);
    round_vectors<Stochastic, kTileVectors>(values, partials, stream, kHalf, history);
  }
  IPU_UNROLL for (int i = 0; i < kTileValues; i += kLanes) {
    float* total = block.totals + first + i;
    store(total, Bits(Floats(load(total)) + Floats(load(partials + i))));
  }
}

template <bool Stochastic>
void round_totals(const PartialsJob& job, Block& block) {
  const Counters start = Stochastic ? first_counters(job.keys[0], job.site) : Counters{};
  for (int i = 0; i < block.row_count * kPanelColumns; i += kPanelColumns) {
    Bits values[kRowVectors];
    IPU_UNROLL for (int v = 0; v < kRowVectors; ++v) values[v] = load(block.totals + i + v * kLanes);
    History history = {job.counted, job.nan_on_overflow, block.flags + i};
    round_vectors<Stochastic, kRowVectors>(values, block.totals + i, {block.counters, i, start}, kHalf, history);
  }
}

void tally_block(const Block& block, IpuTally& tally) {
  uint32_t column_mask[kPanelColumns];
  for (int c = 0; c < kPanelColumns; ++c) column_mask[c] = c < block.column_count ? ~0u : 0u;
  Ints saturated = {}, flushed = {}, large = {}, nan = {};
  for (int i = 0; i < block.row_count * kPanelColumns; i += kLanes) {
    const Bits real = load(column_mask + i % kPanelColumns);
    const Ints magnitude = Ints(load(block.totals + i) & real & kMagnitude);
    const Bits flags = load(block.flags + i) & real;
    saturated -= (flags & uint32_t(History::kSaturated)) != 0;
    flushed -= ((flags & uint32_t(History::kFlushed)) != 0) & (magnitude == 0);
    large -= (magnitude > kHalf.large) & (magnitude <= kInfinity);
    nan -= magnitude > kInfinity;
  }
  tally.saturated += sum_lanes(saturated);
  tally.flushed += sum_lanes(flushed);
  tally.large += sum_lanes(large);
  tally.nan += sum_lanes(nan);
}

void write_block(const PartialsJob& job, const Block& block) {
  const bool adjacent = columns_are_adjacent(block, &IpuAxisEntry::output);
  for (int r = 0; r < block.row_count; ++r) {
    float* to = job.output + block.batch->output + block.rows[r].output;
    const float* from = block.totals + r * kPanelColumns;
    if (adjacent) {
      for (int c = 0; c < kPanelColumns; c += kLanes) store(to + block.columns[0].output + c, load(from + c));
    } else {
      for (int c = 0; c < block.column_count; ++c) to[block.columns[c].output] = from[c];
    }
  }
}

template <bool Stochastic>
void multiply_block(const PartialsJob& job, Block& block) {
  const IpuPass* next = job.product->passes;
  const IpuPass* end = next + job.product->pass_count;
  const uint64_t pass_key = Stochastic ? fold(job.keys[0], job.site) : 0;
  int chain_count = 0;
  for (Chain chain; next != end; ++chain_count) {
    chain.passes = next;
    chain.pass_count = 0;
    for (; next != end && next->number / kChainPasses == chain.passes->number / kChainPasses; ++next) {
      chain.starts[chain.pass_count++] = first_counters(pass_key, next->number);
    }
    pack_panel(job, block, chain);
    for (int row = 0; row < block.row_count; row += kTileRows) run_chain<Stochastic>(job, chain, block, row);
  }
  if (chain_count > 1) round_totals<Stochastic>(job, block);  // one chain is on the grid already
}

void partials_task(const void* context, int64_t task, IpuTally& tally) {
  const PartialsJob& job = *static_cast<const PartialsJob*>(context);
  const IpuProduct& product = *job.product;
  const int64_t first_column = task % job.panel_count * kPanelColumns;
  const int64_t first_row = task / job.panel_count % job.block_count * job.block_rows;
  Block block;
  block.batch = product.batches + task / job.panel_count / job.block_count;
  block.rows = product.rows + first_row;
  block.columns = product.columns + first_column;
  block.row_count = int(least(job.block_rows, product.row_count - first_row));
  block.column_count = int(least(kPanelColumns, product.column_count - first_column));

  clear_block(block);
  job.keys ? multiply_block<true>(job, block) : multiply_block<false>(job, block);
  if (job.counted) tally_block(block, tally);
  write_block(job, block);
}
