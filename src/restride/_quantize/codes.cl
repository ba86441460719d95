// Reads a run of codes of each scheme. kernel.py defines the names in capitals.

// A value is (code - BIAS) * scale + minimum. Only ggml's blocks hold the last two themselves.
typedef struct {
  u64 codes;  // each in CODE_BITS, the first lowest
  u32 scale, minimum;
} Run;

// At most 8 bytes, in the widest accesses that their alignment, `grain`, allows.
INLINE u64 read_bytes(GLOBAL const u8* at, int count, int grain) {
  const int width = LESSER(count, grain);
  if (width == 8) return *(GLOBAL const u64*)at;
  u64 bytes = 0;
  UNROLL for (int i = 0; i < 8; ++i) {
    if (i >= count || i % width != 0) continue;
    const u32 word = width == 4   ? *(GLOBAL const u32*)(at + i)
                     : width == 2 ? *(GLOBAL const u16*)(at + i)
                                  : at[i];
    bytes |= (u64)word << (8 * i);
  }
  return bytes;
}

INLINE u32 as_float32(u64 bits, Format from) {
  const Format to = FLOAT32_FORMAT;
  return (u32)cast_part(swap_if_needed(bits, from), from, to, 0, 0);
}

INLINE u32 read_number(GLOBAL const u8* at, Format format, int grain) {
  return as_float32(read_bytes(at, format.width / 8, grain), format);
}

// `code - bias`, exactly. Few of a GPU's units convert integers, and all of them add.
INLINE u32 centered(u32 code, int bias) {
  return bits_of(float_of(0x4B000000u | code) - (float)(0x800000 + bias));
}

#define EACH_BYTE(byte) ((u64)(byte) * 0x0101010101010101)

#if PIECE_VALUES <= 2  // codes alone, one after another

#define CODE_BITS (8 / PIECE_VALUES)
#define HAS_MINIMUM 0
#define BIAS (1 << (CODE_BITS - 1))

INLINE Run read_run(GLOBAL const u8* piece, u32 first) {
  Run run = {read_bytes(piece, (RUN + PIECE_VALUES - 1) / PIECE_VALUES, DATA_GRAIN), 0, 0};
  if (RUN < PIECE_VALUES) run.codes >>= CODE_BITS * first;
  if (CODES == INT8) run.codes ^= EACH_BYTE(0x80);
  if (CODES == INT4) run.codes ^= EACH_BYTE(0x88);
  return run;
}

#else  // ggml's blocks, whose fields csrc/quantize/kernels/ggml.h lists

#define CODE_BITS 8
#if CODES == Q4_1 || CODES == Q5_1 || CODES == Q2_K || CODES == Q4_K || CODES == Q5_K
#define HAS_MINIMUM 1
#else
#define HAS_MINIMUM 0
#endif
#define BIAS \
  (HAS_MINIMUM ? 0 : CODES == Q8_0 ? 128 : CODES == Q6_K ? 32 : CODES == Q5_0 ? 16 \
                   : CODES == Q4_0 ? 8 : 4)

// `count` bits of each of the run's bytes, from bit `first` on.
INLINE u64 read_bits(GLOBAL const u8* at, u32 first, int count) {
  const u64 bytes = read_bytes(at, RUN, DATA_GRAIN);
  const u32 mask = (u32)EACH_BYTE((1 << count) - 1);
  return ((u32)bytes >> first & mask) | (u64)((u32)(bytes >> 32) >> first & mask) << 32;
}

INLINE u32 read_float16(GLOBAL const u8* at) {
  const Format float16 = FLOAT16_FORMAT;
  return read_number(at, float16, DATA_GRAIN);
}

// Byte i is bit i.
INLINE u32 spread_four_bits(u32 bits) { return (bits & 15) * 0x204081u & 0x01010101u; }

// A group's small integer, times the float16 at `at`.
INLINE u32 group_factor(u32 code, int bias, GLOBAL const u8* at) {
  return product32(centered(code, bias), read_float16(at));
}

INLINE Run read_run(GLOBAL const u8* block, u32 first) {
  Run run = {0, 0, 0};
#if PIECE_VALUES == 32
  run.scale = read_float16(block);
  if (HAS_MINIMUM) run.minimum = read_float16(block + 2);
  if (CODES == Q8_0) {
    run.codes = read_bytes(block + 2 + first, RUN, DATA_GRAIN) ^ EACH_BYTE(0x80);
  } else {
    run.codes = read_bits(block + PIECE_BYTES - 16 + first % 16, first / 16 * 4, 4);
  }
#if CODES == Q5_0 || CODES == Q5_1
  const u32 fifths = (u32)block[PIECE_BYTES - 20 + first / 8] >> first % 8;
  run.codes |= spread_four_bits(fifths) << 4 | (u64)(spread_four_bits(fifths >> 4) << 4) << 32;
#endif
#else
  const u32 row = first / 32, group = first / 16;  // 8 rows of 32, in groups of 16
  GLOBAL const u8* const column = block + first % 32;
#if CODES == Q2_K
  run.codes = read_bits(column + 16 + row / 4 * 32, row % 4 * 2, 2);
  run.scale = group_factor(block[group] & 15, 0, block + 80);
  run.minimum = group_factor(block[group] >> 4, 0, block + 82) ^ SIGN32;
#elif CODES == Q3_K
  run.codes = read_bits(column + 32 + row / 4 * 32, row % 4 * 2, 2);
  run.codes |= read_bits(column, row, 1) << 2;
  const u32 low = (u32)block[96 + group % 8] >> (group / 8 * 4) & 15;
  const u32 high = (u32)block[104 + group % 4] >> (group / 4 * 2) & 3;
  run.scale = group_factor(low | high << 4, 32, block + 108);
#elif CODES == Q6_K
  run.codes = read_bits(column + row / 4 * 64 + row % 2 * 32, row % 4 / 2 * 4, 4);
  run.codes |= read_bits(column + 128 + row / 4 * 32, row % 4 * 2, 2) << 4;
  run.scale = group_factor(block[192 + group] ^ 0x80, 128, block + 208);
#else  // Q4_K and Q5_K, whose groups are rows
  run.codes = read_bits(column + PIECE_BYTES - 128 + row / 2 * 32, row % 2 * 4, 4);
  if (CODES == Q5_K) run.codes |= read_bits(column + 16, row, 1) << 4;
  // The scale's integer is in the low byte, and the minimum's in the next.
  const u32 pair = block[4 + row % 4] | (u32)block[8 + row % 4] << 8, rest = block[12 + row % 4];
  const u32 both = row < 4 ? pair & 0x3F3F : (pair >> 2 & 0x3030) | ((rest | rest << 4) & 0x0F0F);
  run.scale = group_factor(both & 255, 0, block);
  run.minimum = group_factor(both >> 8, 0, block + 2) ^ SIGN32;
#endif
#endif
  return run;
}

#endif

// The run's code number `i`, as a float32.
INLINE u32 code_of(Run run, int i) {
  const u32 word = (u32)(run.codes >> (i * CODE_BITS / 32 * 32));
  const u32 code = word >> (i * CODE_BITS % 32) & ((1 << CODE_BITS) - 1);
#if CODES == E4M3
  const Format e4m3 = E4M3_FORMAT;
  return as_float32(code, e4m3);
#elif CODES == E2M1
  // In a float16, these bits are the magnitude over 2**14. Codes four apart are moved together.
  const Format float16 = FLOAT16_FORMAT;
  const u32 pair = (i % 4 < 3 ? word << ((9 - i % 4 * 4) & 31) : word >> 3) & 0x0E000E00u;
  const u32 small = as_float32((u16)(pair >> (i / 4 * 16)), float16);
  return product32(small, bits_of(16384.0f)) | (code & 8) << 28;
#else
  return centered(code, BIAS);
#endif
}
