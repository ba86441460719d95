// Kernels for GPUs: neighbouring threads touch neighbouring bytes, and each thread issues all of
// its loads before it needs the first.

typedef struct ALIGNED(LANES * sizeof(Src)) {
  Src lanes[LANES];
} SrcPack;

typedef struct ALIGNED(LANES * sizeof(Dst)) {
  Dst lanes[LANES];
} DstPack;

INLINE u32 block_of_thread(int turn) { return (GROUP_ID * TURNS + turn) * GROUP_SIZE + LOCAL_ID; }

// A block is one element.
COPY_KERNEL(copy_elements) {
  Src elements[TURNS];
  Factors factors[TURNS];
  i64 targets[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    // Threads past the end load the last block again, so that no branch separates the loads.
    const Block block = BLOCK(LESSER(block_of_thread(turn), WALK->blocks - 1));
    elements[turn] = load(src + block.src);
    factors[turn] = FACTORS(block, 0, 0);
    targets[turn] = block.dst;
  }
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    const Dst element = cast(elements[turn], factors[turn]);
    if (block_of_thread(turn) < WALK->blocks) store(dst + targets[turn], element);
  }
}

// A block is LANES elements that are adjacent and aligned on both sides: one wide load and store.
COPY_KERNEL(copy_packs) {
  SrcPack packs[TURNS];
  Block blocks[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    blocks[turn] = BLOCK(LESSER(block_of_thread(turn), WALK->blocks - 1));
    packs[turn] = *(GLOBAL const SrcPack*)(src + blocks[turn].src);
  }
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    DstPack pack;
    Factors factors = FACTORS(blocks[turn], 0, 0);
    UNROLL for (int i = 0; i < LANES; ++i) {
      if (do_factors_vary(WALK->x)) factors = FACTORS(blocks[turn], i, 0);
      pack.lanes[i] = cast(packs[turn].lanes[i], factors);
    }
    if (block_of_thread(turn) < WALK->blocks) *(GLOBAL DstPack*)(dst + blocks[turn].dst) = pack;
  }
}

// A place in a tile whose rows are 2**bits long.
typedef struct {
  u32 row, column;
} Place;

INLINE Place place_of(u32 index, int bits) {
  const Place place = {index >> bits, index & ((1u << bits) - 1)};
  return place;
}

// A block is a tile of TILE elements, whose sides are powers of two and at least 2. It is read
// along y and written along x. An element's place is the sum of its thread's and its turn's, so
// a thread multiplies once, and the rest is the same for the whole group.
COPY_KERNEL(copy_tiles) {
  SHARED Src tile[TILE + TILE / 2];
  const Block block = BLOCK(GROUP_ID);
  const int x_bits = ceil_log2(WALK->x.block), y_bits = ceil_log2(WALK->y.block);
  // The padding spreads the elements that 32 threads write out over the 32 four-byte banks.
  const u32 bank = y_bits < 5 ? 1 : (u32)GREATER(4 / SRC_SIZE, 1);
  const u32 pitch = WALK->y.block + GREATER(32u >> x_bits, 1u) * bank;

  Place own = place_of(LOCAL_ID, y_bits);
  const i64 in = block.src + own.row * WALK->x.src_stride + own.column * WALK->y.src_stride;
  Src elements[TILE / GROUP_SIZE];
  UNROLL for (int turn = 0; turn < TILE / GROUP_SIZE; ++turn) {
    const Place step = place_of(turn * GROUP_SIZE, y_bits);
    const i64 ahead = step.row * WALK->x.src_stride + step.column * WALK->y.src_stride;
    const Src nothing = {{0}};
    elements[turn] = nothing;
    if ((own.row + step.row < block.width) & (own.column + step.column < block.height)) {
      elements[turn] = load(src + in + ahead);
    }
  }
  UNROLL for (int turn = 0; turn < TILE / GROUP_SIZE; ++turn) {
    const Place step = place_of(turn * GROUP_SIZE, y_bits);
    tile[(own.row * pitch + own.column) + (step.row * pitch + step.column)] = elements[turn];
  }
  BARRIER();

  own = place_of(LOCAL_ID, x_bits);
  const i64 out = block.dst + own.row * WALK->y.dst_stride + own.column * WALK->x.dst_stride;
  UNROLL for (int turn = 0; turn < TILE / GROUP_SIZE; ++turn) {
    const Place step = place_of(turn * GROUP_SIZE, x_bits);
    const i64 ahead = step.row * WALK->y.dst_stride + step.column * WALK->x.dst_stride;
    const Src element = tile[(own.column * pitch + own.row) + (step.column * pitch + step.row)];
    const u32 x = own.column + step.column, y = own.row + step.row;
    if ((y < block.height) & (x < block.width)) {
      store(dst + out + ahead, cast(element, FACTORS(block, x, y)));
    }
  }
}
