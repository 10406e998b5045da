// The draws of torch's Bernoulli on a CPU, a vector at a time. Part of rows.cpp.
//
// Torch takes two words of the Mersenne Twister for each element, and compares their last 53 bits with a threshold.

constexpr int kWords = 624, kFarWord = 397;

// The start of what torch.get_rng_state() gives.
struct GeneratorState {
  uint64_t seed;
  int32_t left, seeded;  // `left` is one more than the words that are still to be used.
  uint64_t next, words[kWords];
};

// A word depends on others at least 227 places back, so a vector of them can be made at once.
static void twist(uint32_t* words) {
  for (int i = 0; i < kWords; i += kLanes) {
    const Bits mixed = (load(words + i) & 0x80000000u) | (load(words + i + 1) & 0x7FFFFFFFu);
    const Bits far = load(words + (i + kFarWord) % kWords);
    store(words + i, far ^ (mixed >> 1) ^ (-(mixed & 1) & 0x9908B0DFu));
    if (i == 0) memcpy(words + kWords, words, kLanes * sizeof(uint32_t));  // For the loads that wrap round.
  }
}

static void temper(const uint32_t* words, uint32_t* to) {
  for (int i = 0; i < kWords; i += kLanes) {
    Bits y = load(words + i);
    y ^= y >> 11;
    y ^= (y << 7) & 0x9D2C5680u;
    y ^= (y << 15) & 0xEFC60000u;
    store(to + i, y ^ (y >> 18));
  }
}

IPU_ENTRY void ipu_bernoulli(GeneratorState* state, float* to, int64_t count, int64_t threshold) {
  typedef int64_t Pairs __attribute__((vector_size(4 * kLanes), aligned(4)));
  typedef float Results __attribute__((vector_size(2 * kLanes), aligned(4)));
  typedef int32_t Marks __attribute__((vector_size(2 * kLanes)));
  // Place 0 of `tempered` is for the odd word that the last twist left over.
  uint32_t words[kWords + kLanes], tempered[1 + kWords];
  for (int i = 0; i < kWords; ++i) words[i] = state->words[i];
  temper(words, tempered + 1);
  int place = 1 + kWords - (state->left - 1);
  for (const float* end = to + count; to != end;) {
    if (place >= kWords) {
      tempered[0] = tempered[kWords];
      place -= kWords;
      twist(words);
      temper(words, tempered + 1);
    }
    for (; place + kLanes <= 1 + kWords && end - to >= kLanes / 2; place += kLanes, to += kLanes / 2) {
      const Pairs pairs = *reinterpret_cast<const Pairs*>(tempered + place);
      const Pairs values = (pairs & 0x1FFFFF) << 32 | ((pairs >> 32) & 0xFFFFFFFF);
      *reinterpret_cast<Results*>(to) = Results(__builtin_convertvector(values < threshold, Marks) & 0x3F800000);
    }
    for (; place < kWords && to != end; place += 2) {
      *to++ = (int64_t(tempered[place] & 0x1FFFFF) << 32 | tempered[place + 1]) < threshold;
    }
  }
  for (int i = 0; i < kWords; ++i) state->words[i] = words[i];
  state->next = place - 1, state->left = kWords + 2 - place;
}
