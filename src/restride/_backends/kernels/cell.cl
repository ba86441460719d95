// A cell is what one GPU thread loads: ROWS by LANES pixels, each of CHANNELS elements. It arrives
// in aligned chunks of 4 to 16 bytes, and stays in registers, where every index is a constant.
// cell.py has the constants, and gpu.py chooses them.

// How one side is reached.
#define WHOLE 0    // its runs are whole, aligned chunks
#define SHIFTED 1  // its runs start and end anywhere
#define STRIDED 2  // its elements are far apart

typedef struct ALIGNED(SRC_CHUNK) {
  u32 words[SRC_CHUNK / 4];
} SrcChunk;

typedef struct ALIGNED(DST_CHUNK) {
  u32 words[DST_CHUNK / 4];
} DstChunk;

// A run is adjacent bytes of the source: the pixels of one row, or of one of its planes.
#define SRC_PLANES (IS_SRC_PLANAR ? CHANNELS : 1)
#define RUN_CHUNKS (LANES * PITCH * (int)SRC_SIZE / SRC_CHUNK + (SRC_ACCESS == SHIFTED))
#define RUN_WORDS (RUN_CHUNKS * SRC_CHUNK / 4)

typedef struct {
  u32 runs[ROWS * SRC_PLANES][RUN_WORDS];
  u32 shifts[ROWS * SRC_PLANES];  // bytes before each run in its first chunk
} Cell;

// The number that starts at byte `at`. If it is narrower than a word, other bytes lie above it.
INLINE u64 take(const u32* words, int at, int size) {
  if (size == 8) return (u64)words[at / 4 + 1] << 32 | words[at / 4];
  return words[at / 4] >> at % 4 * 8;
}

// A word's bytes are put in rising order.
INLINE void put(u32* words, int at, int size, u64 bits) {
  words[at / 4] = (at % 4 ? words[at / 4] : 0) | (u32)bits << at % 4 * 8;
  if (size == 8) words[at / 4 + 1] = (u32)(bits >> 32);
}

// Drops the first `shift` bytes: a multiple of `grain`, and less than a chunk.
INLINE void drop_bytes(u32* words, int count, u32 shift, int chunk, int grain) {
  UNROLL for (int step = 2; step > 0; --step) {
    UNROLL for (int i = 0; i + step < count; ++i) {
      const u32 near = words[i], far = words[i + step];
      if (4 * step < chunk && 4 * step >= grain) words[i] = shift & 4 * step ? far : near;
    }
  }
  UNROLL for (int i = 0; i + 1 < count; ++i) {
    if (grain < 4) words[i] = (u32)(((u64)words[i + 1] << 32 | words[i]) >> (8 * shift & 31));
  }
}

// The bytes after the last whole chunk of a span. The buffer may end with them.
INLINE SrcChunk load_tail(GLOBAL const u8* span, i64 size) {
  SrcChunk tail = {{0}};
  NO_UNROLL for (u32 i = 0; i < (u32)size % SRC_CHUNK; ++i) {
    const u32 byte = (u32)span[(size & -SRC_CHUNK) + i] << i % 4 * 8;
    UNROLL for (u32 k = 0; k < SRC_CHUNK / 4; ++k) tail.words[k] |= i / 4 == k ? byte : 0;
  }
  return tail;
}

// Only issues the loads, so that a thread has them all in flight at once. `at` is the lowest byte
// of the first run. What lies outside `rows` by `lanes` pixels is left undefined.
INLINE void load_cell(Cell* cell, GLOBAL const u8* src, CONSTANT Walk* walk, Offsets offsets,
                      i64 at, int rows, int lanes, i64 row_step, i64 lane_step) {
  const i64 plane_step = walk->channel.src_stride;
#if SRC_ACCESS == SHIFTED
  // Chunks reach beyond their runs, but not beyond the span of the whole source.
  const i64 start = offsets.src + walk->src_start, whole = walk->src_size & -SRC_CHUNK;
  src += start;
  at -= start;
  const i64 reach = GREATER((ROWS - 1) * row_step, 0) + GREATER((SRC_PLANES - 1) * plane_step, 0);
  SrcChunk tail = {{0}};
  if (at > whole - reach - 4 * RUN_WORDS) tail = load_tail(src, walk->src_size);
#endif
  UNROLL for (int run = 0; run < ROWS * SRC_PLANES; ++run) {
    const int is_inside = (run / SRC_PLANES < rows) & (lanes > 0);
    const i64 first = at + run / SRC_PLANES * row_step + run % SRC_PLANES * plane_step;
    cell->shifts[run] = (u32)first % SRC_CHUNK;
#if SRC_ACCESS == STRIDED
    UNROLL for (int lane = 0; lane < LANES; ++lane) {
      Src element = {{0}};
      if (is_inside & (lane < lanes)) element = load(src + first + lane * lane_step);
      UNROLL for (int part = 0; part < SRC_PARTS; ++part) {
        const int size = sizeof(SRC_PART);
        put(cell->runs[run], (lane * SRC_PARTS + part) * size, size, element.parts[part]);
      }
    }
#else
    UNROLL for (int i = 0; i < RUN_CHUNKS; ++i) {
#if SRC_ACCESS == SHIFTED
      const i64 place = (first & -SRC_CHUNK) + i * SRC_CHUNK;
      SrcChunk chunk = tail;
      if (is_inside & ((u64)place < (u64)whole)) chunk = *(GLOBAL const SrcChunk*)(src + place);
#else
      SrcChunk chunk = {{0}};
      if (is_inside) chunk = ((GLOBAL const SrcChunk*)(src + first))[i];
#endif
      UNROLL for (int k = 0; k < SRC_CHUNK / 4; ++k) {
        cell->runs[run][i * SRC_CHUNK / 4 + k] = chunk.words[k];
      }
    }
#endif
  }
}

INLINE void align_cell(Cell* cell) {
#if SRC_ACCESS == SHIFTED
  UNROLL for (int run = 0; run < ROWS * SRC_PLANES; ++run) {
    drop_bytes(cell->runs[run], RUN_WORDS, cell->shifts[run], SRC_CHUNK, SRC_GRAIN);
  }
#endif
}

// Casts one element of an aligned cell to the element at `index` in `words`.
INLINE void cast_from(const Cell* cell, int row, int lane, int channel, Factors factors,
                      u32* words, int index) {
  const u32* run = cell->runs[row * SRC_PLANES + (IS_SRC_PLANAR ? channel : 0)];
  const int within = IS_SRC_PLANAR ? 0 : ARE_CHANNELS_REVERSED ? CHANNELS - 1 - channel : channel;
  const int place = (IS_MIRRORED ? LANES - 1 - lane : lane) * PITCH + within;
  Src element;
  UNROLL for (int part = 0; part < SRC_PARTS; ++part) {
    const int size = sizeof(SRC_PART);
    element.parts[part] = (SRC_PART)take(run, (place * SRC_PARTS + part) * size, size);
  }
  const Dst result = cast(element, factors);
  UNROLL for (int part = 0; part < DST_PARTS; ++part) {
    const int size = sizeof(DST_PART);
    put(words, (index * DST_PARTS + part) * size, size, result.parts[part]);
  }
}

// The factors of an element of a block, or of the nearest one if it lies outside.
#define CELL_FACTORS(block, x, y, channel)                          \
  FACTORS(in_channel(WALK, block, channel),                         \
          DO_FACTORS_VARY_IN_X ? LESSER(x, (block).width - 1) : 0, \
          DO_FACTORS_VARY_IN_Y ? LESSER(y, (block).height - 1) : 0)

INLINE Block in_channel(CONSTANT Walk* walk, Block block, int channel) {
  IF_TABLE(block.scale += channel * walk->channel.scale_stride;)
  IF_TABLE(block.shift += channel * walk->channel.shift_stride;)
  return block;
}

// Stores a chunk of a row that lies in shared memory. The row has `room` bytes from there on.
// If SHIFTED, this writes the aligned chunk that holds `at`, which the chunk before completes.
INLINE void store_chunk(GLOBAL u8* dst, i64 at, IN_SHARED const DstChunk* staged, int is_first,
                        int room, i64 step) {
#if DST_ACCESS == WHOLE
  if (room > 0) *(GLOBAL DstChunk*)(dst + at) = *staged;
#elif DST_ACCESS == SHIFTED
  const int shift = (u32)at % DST_CHUNK, count = DST_CHUNK / 4;
  const DstChunk low = staged[-(shift > 0)];
  DstChunk chunk = *staged;
  u32 words[2 * DST_CHUNK / 4];
  UNROLL for (int i = 0; i < count; ++i) words[i] = low.words[i], words[count + i] = chunk.words[i];
  drop_bytes(words, 2 * count, (u32)-shift % DST_CHUNK, DST_CHUNK, sizeof(DST_GRAIN));
  UNROLL for (int i = 0; i < count; ++i) chunk.words[i] = words[i];
  const int start = is_first ? shift : 0, end = room + shift;
  dst += at & -DST_CHUNK;
  if ((start == 0) & (end >= DST_CHUNK)) {
    *(GLOBAL DstChunk*)dst = chunk;
  } else if (end > start) {
    const u32 wanted = (1u << LESSER(end, DST_CHUNK)) - (1u << start);
    UNROLL for (int i = 0; i < DST_CHUNK; i += sizeof(DST_GRAIN)) {
      const DST_GRAIN part = (DST_GRAIN)take(words, i, sizeof(DST_GRAIN));
      if (wanted >> i & 1) *(GLOBAL DST_GRAIN*)(dst + i) = part;
    }
  }
#else
  const DstChunk chunk = *staged;
  UNROLL for (int i = 0; i < DST_CHUNK / (int)DST_SIZE; ++i) {
    Dst element;
    UNROLL for (int part = 0; part < DST_PARTS; ++part) {
      const int size = sizeof(DST_PART);
      element.parts[part] = (DST_PART)take(chunk.words, (i * DST_PARTS + part) * size, size);
    }
    if (i * (int)DST_SIZE < room) store(dst + at + i * step, element);
  }
#endif
}
