// Kernels for CPU devices. A group is one thread, whose plain loops the compiler vectorises.

INLINE u32 first_block(CONSTANT Walk* walk, u32 group) {
  return LESSER(group * walk->blocks_per_group, walk->blocks);
}

// Straight from the source to the destination.
COPY_KERNEL(copy_rows) {
  const i64 dst_step = WALK->x.dst_stride, src_step = WALK->x.src_stride;
  const u32 end = first_block(WALK, GROUP_ID + 1);
  for (u32 number = first_block(WALK, GROUP_ID); number < end; ++number) {
    const Block block = BLOCK(number);
    const i64 width = block.width;
    for (i64 y = 0; y < block.height; ++y) {
      GLOBAL u8* out = dst + block.dst + y * WALK->y.dst_stride;
      GLOBAL const u8* in = src + block.src + y * WALK->y.src_stride;
      if (dst_step == DST_SIZE && src_step == SRC_SIZE && !do_factors_vary(WALK->x)) {
        const Factors factors = FACTORS(block, 0, y);
        for (i64 x = 0; x < width; ++x) {
          store(out + x * DST_SIZE, cast(load(in + x * SRC_SIZE), factors));
        }
      } else {
        for (i64 x = 0; x < width; ++x) {
          store(out + x * dst_step, cast(load(in + x * src_step), FACTORS(block, x, y)));
        }
      }
    }
  }
}

// With a constant step, this becomes wide loads and shuffles.
INLINE void gather_rows(Src* tile, GLOBAL const u8* in, Block block, i64 x_step, i64 y_step) {
  for (i64 y = 0; y < block.height; ++y) {
    for (i64 x = 0; x < block.width; ++x) {
      tile[y * block.width + x] = load(in + x * x_step + y * y_step);
    }
  }
}

// With a constant count and pitch, this becomes shuffles and wide stores.
INLINE void gather_columns(Src* tile, GLOBAL const u8* in, int count, i64 pitch, i64 height,
                           i64 x_step, i64 y_step) {
  for (i64 y = 0; y < height; ++y) {
    UNROLL for (int x = 0; x < 4; ++x) {
      if (x < count) tile[y * pitch + x] = load(in + x * x_step + y * y_step);
    }
  }
}

#define MOST_QUADS 64

typedef struct {
  Src elements[4];
} Quad;

// Shuffling four narrow columns together first leaves a quarter of the scattered moves.
INLINE void gather_quads(Src* tile, GLOBAL const u8* in, i64 pitch, i64 height, i64 x_step) {
  Src quads[4 * MOST_QUADS];
  for (i64 top = 0; top < height; top += MOST_QUADS) {
    const i64 count = LESSER(height - top, (i64)MOST_QUADS);
    gather_columns(quads, in + top * SRC_SIZE, 4, 4, count, x_step, SRC_SIZE);
    for (i64 y = 0; y < count; ++y) *(Quad*)(tile + (top + y) * pitch) = ((Quad*)quads)[y];
  }
}

INLINE void gather(Src* tile, GLOBAL const u8* in, Block block, i64 x_step, i64 y_step) {
  const i64 width = block.width, height = block.height;
  if (y_step == SRC_SIZE && width == 2) {
    gather_columns(tile, in, 2, 2, height, x_step, SRC_SIZE);
  } else if (y_step == SRC_SIZE && width == 3) {
    gather_columns(tile, in, 3, 3, height, x_step, SRC_SIZE);
  } else if (y_step == SRC_SIZE && width == 4) {
    gather_columns(tile, in, 4, 4, height, x_step, SRC_SIZE);
  } else if (x_step == 2 * SRC_SIZE) {
    gather_rows(tile, in, block, 2 * SRC_SIZE, y_step);
  } else if (x_step == 3 * SRC_SIZE) {
    gather_rows(tile, in, block, 3 * SRC_SIZE, y_step);
  } else if (x_step == 4 * SRC_SIZE) {
    gather_rows(tile, in, block, 4 * SRC_SIZE, y_step);
  } else if (height < 4) {
    gather_rows(tile, in, block, x_step, y_step);
  } else {
    // Few source lines at a time: lines a power of two apart would evict each other.
    i64 x = 0;
    for (; x + 4 <= width; x += 4) {
      if ((SRC_SIZE <= 2) & (y_step == SRC_SIZE)) {
        gather_quads(tile + x, in + x * x_step, width, height, x_step);
      } else {
        gather_columns(tile + x, in + x * x_step, 4, width, height, x_step, y_step);
      }
    }
    for (; x < width; ++x) {
      gather_columns(tile + x, in + x * x_step, 1, width, height, x_step, y_step);
    }
  }
}

// For a destination that is dense along x, and factors that do not vary along it. Gathering first
// lets the cast run on dense rows.
COPY_KERNEL(copy_gathered) {
  Src tile[TILE];
  const u32 end = first_block(WALK, GROUP_ID + 1);
  for (u32 number = first_block(WALK, GROUP_ID); number < end; ++number) {
    const Block block = BLOCK(number);
    gather(tile, src + block.src, block, WALK->x.src_stride, WALK->y.src_stride);
    const int is_one_row =
        WALK->y.dst_stride == block.width * DST_SIZE && !do_factors_vary(WALK->y);
    const i64 width = is_one_row ? block.width * block.height : block.width;
    const i64 height = is_one_row ? 1 : block.height;
    for (i64 y = 0; y < height; ++y) {
      GLOBAL u8* out = dst + block.dst + y * WALK->y.dst_stride;
      const Factors factors = FACTORS(block, 0, y);
      for (i64 x = 0; x < width; ++x) store(out + x * DST_SIZE, cast(tile[y * width + x], factors));
    }
  }
}
