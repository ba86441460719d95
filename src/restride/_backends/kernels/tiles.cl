// For transposes. A block is a tile with a cell for each thread. A thread reads its cell along y
// and transposes it in registers. The group then writes the tile along x, from shared memory.

#define Y_CELLS (GROUP_SIZE / X_CELLS)
#define PIXEL_SIZE (CHANNELS * (int)DST_SIZE)
#define ROW_CHUNKS (X_CELLS * ROWS * PIXEL_SIZE / DST_CHUNK)
#define TILE_CHUNKS (Y_CELLS * LANES * ROW_CHUNKS)

// A cell gives each row of the tile a few of these.
typedef struct ALIGNED(PIECE) {
  u32 words[PIECE / 4];
} Piece;

// Each cell's rows follow a spare chunk, which puts neighbouring threads in different banks.
INLINE u32 row_start(u32 cell, u32 lane) {
  return 1 + cell * (LANES * ROW_CHUNKS + 1) + lane * ROW_CHUNKS;
}

COPY_KERNEL(copy_tiles) {
  SHARED DstChunk tile[TILE_CHUNKS + Y_CELLS];
  const u32 thread = LOCAL_ID % GROUP_SIZE;
  Block block = BLOCK(GROUP_ID);
  // A shifted chunk needs the one before, so a tile starts with the last columns of the previous.
  block.width = LESSER(block.rest, X_CELLS * ROWS);

  const int x = thread / Y_CELLS * ROWS, y = thread % Y_CELLS * LANES;
  const i64 x_step = WALK->x.src_stride, y_step = WALK->y.src_stride;
  Cell cell;
  load_cell(&cell, src, WALK, offsets, block.src + x * x_step + y * y_step, block.width - x,
            block.height - y, x_step, y_step);
  align_cell(&cell);
  UNROLL for (int lane = 0; lane < LANES; ++lane) {
    u32 words[ROWS * PIXEL_SIZE / 4];
    UNROLL for (int i = 0; i < ROWS * CHANNELS; ++i) {
      const int row = i / CHANNELS, channel = i % CHANNELS;
      const Factors factors = CELL_FACTORS(block, x + row, y + lane, channel);
      cast_from(&cell, row, lane, channel, factors, words, i);
    }
    IN_SHARED u8* start = (IN_SHARED u8*)&tile[row_start(thread % Y_CELLS, lane)];
    UNROLL for (int i = 0; i < ROWS * PIXEL_SIZE / PIECE; ++i) {
      Piece piece;
      UNROLL for (int k = 0; k < PIECE / 4; ++k) piece.words[k] = words[i * PIECE / 4 + k];
      ((IN_SHARED Piece*)(start + x * PIXEL_SIZE))[i] = piece;
    }
  }
  BARRIER();

  const i64 dst_step = WALK->x.dst_stride;
  UNROLL for (int turn = 0; turn * GROUP_SIZE < TILE_CHUNKS; ++turn) {
    const u32 index = turn * GROUP_SIZE + thread;
    const u32 row = index / ROW_CHUNKS, column = index % ROW_CHUNKS, before = column * DST_CHUNK;
    const i64 at = block.dst + row * WALK->y.dst_stride +
                   (DST_ACCESS == STRIDED ? before / PIXEL_SIZE * dst_step : before);
    if (((int)row < block.height) & ((before >= OVERLAP * PIXEL_SIZE) | block.is_first)) {
      store_chunk(dst, at, &tile[row_start(row / LANES, row % LANES) + column], column == 0,
                  block.width * PIXEL_SIZE - (int)before, dst_step);
    }
  }
}
