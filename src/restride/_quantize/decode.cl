// Dequantises. A thread takes a patch of ROWS runs, each of RUN codes that lie side by side, and
// writes it along whichever side is dense in the result. kernel.py packs these structs.

// A place in each array, or a step. `extra` is the zero points, or else the global scale.
typedef struct {
  i64 dst, data;
#if HAS_SCALES
  i64 scales, extra;
#endif
} Places;

typedef struct {
  u64 value;
  u32 multiplier, shift;
} Divisor;

// The first is x, along which the runs lie. The second is y, which counts a patch's rows.
typedef struct {
  Places strides;
  Divisor patches, block;
} Axis;

typedef struct {
  Places first;
  u64 threads, rows;
  Axis axes[RANK];
} Decoding;

typedef struct ALIGNED(16) {
  u32 words[4];
} Sixteen;

// In 32 bits, `number` is under 2**31.
INLINE INDEX quotient(INDEX number, Divisor by) {
  if (sizeof(INDEX) == 8) return (INDEX)(number / by.value);
  return ((u32)((u64)number * by.multiplier >> 32) + number) >> by.shift;
}

// Writes WIDTH values side by side.
INLINE void write_values(GLOBAL u8* at, const u32* values) {
  const Format from = FLOAT32_FORMAT, to = DST_FORMAT;
  Sixteen packed = {{0, 0, 0, 0}};
  UNROLL for (int i = 0; i < WIDTH; ++i) {
    const u64 bits = swap_if_needed(cast_part(values[i], from, to, SATURATE, 0), to);
    packed.words[i * DST_BYTES / 4] |= (u32)bits << (i * DST_BYTES % 4 * 8);
    if (DST_BYTES == 8) packed.words[(2 * i + 1) % 4] = (u32)(bits >> 32);
  }
  UNROLL for (int i = 0; i < WIDTH * DST_BYTES; i += DST_GRAIN) {
    const u32 word = packed.words[i / 4] >> (i % 4 * 8), next = packed.words[(i / 4 + 1) % 4];
    if (DST_GRAIN == 16) *(GLOBAL Sixteen*)at = packed;
    if (DST_GRAIN == 8) *(GLOBAL u64*)(at + i) = word | (u64)next << 32;
    if (DST_GRAIN == 4) *(GLOBAL u32*)(at + i) = word;
    if (DST_GRAIN == 2) *(GLOBAL u16*)(at + i) = (u16)word;
    if (DST_GRAIN == 1) at[i] = (u8)word;
  }
}

KERNEL void dequantize(GLOBAL u8* RESTRICT dst, GLOBAL const u8* RESTRICT data,
#if HAS_SCALES
                       GLOBAL const u8* RESTRICT scales, GLOBAL const u8* RESTRICT extra,
#endif
                       LARGE_PARAMETER(Decoding) given, const Places offsets) {
  CONSTANT Decoding* const decoding = POINTER_TO(given);
  INDEX number = (INDEX)GROUP_ID * GROUP_SIZE + LOCAL_ID;
  if (number >= (INDEX)decoding->threads) return;

  dst += offsets.dst + decoding->first.dst;
  data += offsets.data + decoding->first.data;
#if HAS_SCALES
  scales += offsets.scales + decoding->first.scales;
  extra += offsets.extra + decoding->first.extra;
#endif
  // STACK threads in a row take patches below one another, to fill whole lines of a transpose.
  const u32 level = number % STACK;
  number /= STACK;
  u32 first = 0;  // of the run, within its piece
  UNROLL for (int i = 0; i < RANK; ++i) {
    const Axis axis = decoding->axes[i];
    const INDEX rest = i + 1 < RANK ? quotient(number, axis.patches) : 0;
    INDEX index = number - rest * (INDEX)axis.patches.value;
    number = rest;
    if (i == 0) index *= RUN, first = index % PIECE_VALUES;
    if (i == 1) index = (index * STACK + level) * ROWS;
#if STACK > 1
    if (i == 1 && index >= (INDEX)decoding->rows) return;
#endif
    dst += (i64)index * (i + IS_TURNED == 0 ? DST_BYTES : axis.strides.dst);
    data += i == 0 ? (i64)(index / PIECE_VALUES) * PIECE_BYTES : (i64)index * axis.strides.data;
#if HAS_SCALES
    const INDEX block = quotient(index, axis.block);
    scales += (i64)block * axis.strides.scales;
    if (HAS_ZEROS) extra += (i64)block * axis.strides.extra;
#endif
  }

  // Every load comes before the first store, so they overlap, and none is repeated.
  const Places x = decoding->axes[0].strides, y = decoding->axes[1].strides;
  u32 values[ROWS * RUN];
  UNROLL for (int row = 0; row < ROWS; ++row) {
    Run run = read_run(data + row * y.data, first);
    UNROLL for (int i = 0; i < RUN; ++i) {
      u32 value = code_of(run, i);
#if HAS_SCALES
      const Format of_scales = SCALES_FORMAT, of_extra = EXTRA_FORMAT;
      const int across = VARIES_ACROSS ? i : 0, down = VARIES_DOWN ? row : 0;
      GLOBAL const u8* const scale = scales + across * x.scales + down * y.scales;
      run.scale = read_number(scale, of_scales, SCALES_GRAIN);
      if (HAS_ZEROS) {
        GLOBAL const u8* const zero = extra + across * x.extra + down * y.extra;
        value = sum(value, read_number(zero, of_extra, EXTRA_GRAIN) ^ SIGN32);
      }
      if (HAS_GLOBAL_SCALE) {
        run.scale = product(run.scale, read_number(extra, of_extra, EXTRA_GRAIN));
      }
#endif
      value = product(value, run.scale);
      if (HAS_MINIMUM) value = sum(value, run.minimum);
      values[IS_TURNED ? i * ROWS + row : row * RUN + i] = value;
    }
  }
  UNROLL for (int line = 0; line < ROWS * RUN / WIDTH; ++line) {
    write_values(dst + line * (IS_TURNED ? x.dst : y.dst), values + line * WIDTH);
  }
}
