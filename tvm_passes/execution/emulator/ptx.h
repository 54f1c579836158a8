// Models of the PTX instructions that matrix products use, after the PTX manual.
//
// compiler.py turns each `asm` statement into a call of the function that is named after its
// instruction, with the operands in their order.
#ifndef TVM_PASSES_PTX_H_
#define TVM_PASSES_PTX_H_

// An address in shared memory is an offset from the first array.
inline unsigned __cvta_generic_to_shared(const void* address) {
  return static_cast<const char*>(address) - static_cast<char*>(emulator_dynamic_shared());
}

#define EMULATOR_UNWATCHED __attribute__((noinline, no_sanitize("thread", "undefined")))

namespace emulator::ptx {

inline uint4& shared_piece(unsigned address) {
  if (address % 16) emulator_fault("has a misaligned address in shared memory");
  return static_cast<uint4*>(emulator_dynamic_shared())[address / 16];
}

// The lanes of a warp pass values through a board. Each posts its part, they meet, and each reads
// what it needs. A lane may post again before the others have read, so two boards take turns.
template <class Board>
Board& next_board() {
  static Board boards[2];
  static bool turn[32];
  return boards[turn[lane()] ^= 1];
}

inline void meet() {
  if (!emulator_shuffle(~0u, 0, (lane() + 1) % 32).present) {
    emulator_fault("runs an instruction that needs its whole warp without it");
  }
}

// Each lane gives the address of one line of four 8 x 8 matrices, and gets two elements of each.
EMULATOR_UNWATCHED inline void share_line(uint4 line, bool transposed, uint32_t* const words[4]) {
  auto& lines = next_board<uint16_t[32][8]>();
  memcpy(lines[lane()], &line, sizeof line);
  meet();
  unsigned i = lane() / 4, j = lane() % 4 * 2;
  for (int m = 0; m < 4; ++m) {
    auto at = lines + 8 * m;
    uint32_t low = transposed ? at[j][i] : at[i][j];
    uint32_t high = transposed ? at[j + 1][i] : at[i][j + 1];
    *words[m] = low | high << 16;
  }
}

#define EMULATOR_LDMATRIX(name, transposed)                                                \
  inline void name(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d, unsigned address) { \
    uint32_t* const words[] = {&a, &b, &c, &d};                                            \
    uint4 line = shared_piece(address);                                                    \
    share_line(line, transposed, words);                                                   \
  }
EMULATOR_LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_shared_b16, false)
EMULATOR_LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16, true)

// sums += a * b, for a of 16 x K and b of K x 8. A word holds two neighbours in depth.
template <class T, int K>
EMULATOR_UNWATCHED void multiply(float* sums, const uint32_t* a, const uint32_t* b) {
  struct Board {
    float a[16][K], b[8][K];
  };
  Board& board = next_board<Board>();
  unsigned i = lane() / 4, j = lane() % 4 * 2;
  auto post = [](float* to, uint32_t word) {
    to[0] = float(bits<T>(uint16_t(word)));
    to[1] = float(bits<T>(uint16_t(word >> 16)));
  };
  for (int w = 0; w < K / 4; ++w) post(&board.a[i + w % 2 * 8][j + w / 2 * 8], a[w]);
  for (int w = 0; w < K / 8; ++w) post(&board.b[i][j + w * 8], b[w]);
  meet();
  for (int s = 0; s < 4; ++s) {
    double sum = sums[s];
    for (int k = 0; k < K; ++k) sum += double(board.a[i + s / 2 * 8][k]) * board.b[j + s % 2][k];
    sums[s] = sum;
  }
}

// The operands after the results are the words of a, those of b, and the four sums to add to.
template <class T, int K, class... Operands>
void mma(float& d0, float& d1, float& d2, float& d3, Operands... operands) {
  constexpr int kWords = K / 4 + K / 8;
  static_assert(sizeof...(operands) == kWords + 4);
  uint32_t words[] = {bits<uint32_t>(operands)...};
  float sums[4];
  memcpy(sums, words + kWords, sizeof sums);
  multiply<T, K>(sums, words, words + K / 4);
  d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];
}

#define EMULATOR_MMA(k, kind, T)                                                               \
  template <class... Operands>                                                                 \
  void mma_sync_aligned_m16n8k##k##_row_col_f32_##kind##_##kind##_f32(Operands&... operands) { \
    mma<T, k>(operands...);                                                                    \
  }
EMULATOR_MMA(8, f16, half)
EMULATOR_MMA(16, f16, half)
EMULATOR_MMA(16, bf16, nv_bfloat16)

// A copy may arrive at any time until its thread waits for it. So its target holds NaNs from the
// start, and gets the data only then. The checks on shared memory see both stores.
inline void cp_async_cg_shared_global(unsigned to, const void* from, int size, unsigned read = 16) {
  EmulatorCopy copy = {to, {}};
  if (size != 16 || (read && uintptr_t(from) % 16)) emulator_fault("starts a misaligned copy");
  if (read) memcpy(copy.bytes, from, read);
  emulator_start_copy(copy);
  shared_piece(to) = uint4{~0u, ~0u, ~0u, ~0u};
}

inline void cp_async_commit_group() { emulator_commit_copies(); }

inline void cp_async_wait_group(int pending) {
  for (EmulatorCopy copy; emulator_finish_copy(pending, &copy);) {
    uint4 piece;
    memcpy(&piece, copy.bytes, sizeof piece);
    shared_piece(copy.target) = piece;
  }
}

}  // namespace emulator::ptx

#endif
