// For pixels that are close together on both sides: plain casts, crops, reversals, few channels.
// A block is one cell of one row, and neighbouring threads take neighbouring cells.

#define DST_PLANES (IS_DST_PLANAR ? CHANNELS : 1)
#define PIXEL_SIZE (CHANNELS / DST_PLANES * (int)DST_SIZE)
#define PACK_CHUNKS (LANES * PIXEL_SIZE / DST_CHUNK)
#define SLOTS (TURNS * GROUP_SIZE)

// Results pass through shared memory where a thread's own would not make whole, adjacent sectors.
#define IS_STAGED (DST_ACCESS == SHIFTED || PACK_CHUNKS > 1)

typedef struct ALIGNED(16) {
  i64 at;
  int is_first, room;
} Target;

COPY_KERNEL(copy_packs) {
  SHARED DstChunk staged[IS_STAGED ? 1 + DST_PLANES * SLOTS * PACK_CHUNKS : 1];
  SHARED Target targets[IS_STAGED ? SLOTS : 1];
  const u32 thread = LOCAL_ID % GROUP_SIZE;
  // A shifted chunk needs the one before, so a group starts with the last cell of the previous.
  const u32 first = GROUP_ID * (SLOTS - OVERLAP) + thread;
  const i64 plane_step = WALK->channel.dst_stride;

  Block blocks[TURNS];
  Cell cells[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    blocks[turn] = BLOCK(LESSER(first + turn * GROUP_SIZE, WALK->blocks - 1));
    if (DST_ACCESS == WHOLE) blocks[turn].width = LANES;  // a constant, which needs no tests
    load_cell(&cells[turn], src, WALK, offsets, blocks[turn].src, 1, blocks[turn].width, 0,
              WALK->x.src_stride);
  }

  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    const Block block = blocks[turn];
    const u32 slot = turn * GROUP_SIZE + thread;
    const int is_inside = first + turn * GROUP_SIZE < WALK->blocks;
    align_cell(&cells[turn]);
    UNROLL for (int plane = 0; plane < DST_PLANES; ++plane) {
      u32 words[PACK_CHUNKS * DST_CHUNK / 4];
      UNROLL for (int i = 0; i < LANES * CHANNELS / DST_PLANES; ++i) {
        const int lane = IS_DST_PLANAR ? i : i / CHANNELS;
        const int channel = IS_DST_PLANAR ? plane : i % CHANNELS;
        cast_from(&cells[turn], 0, lane, channel, CELL_FACTORS(block, lane, 0, channel), words, i);
      }
      UNROLL for (int i = 0; i < PACK_CHUNKS; ++i) {
        DstChunk chunk;
        UNROLL for (int k = 0; k < DST_CHUNK / 4; ++k) chunk.words[k] = words[i * DST_CHUNK / 4 + k];
        if (IS_STAGED) {
          staged[1 + (plane * SLOTS + slot) * PACK_CHUNKS + i] = chunk;
        } else if (is_inside) {
          *(GLOBAL DstChunk*)(dst + block.dst + plane * plane_step) = chunk;
        }
      }
    }
    const int is_own = is_inside & ((slot >= OVERLAP) | (GROUP_ID == 0));
    const Target target = {block.dst, block.is_first, is_own ? block.width * PIXEL_SIZE : -16};
    if (IS_STAGED) targets[slot] = target;
  }
  if (!IS_STAGED) return;
  BARRIER();

  UNROLL for (int turn = 0; turn < TURNS * PACK_CHUNKS; ++turn) {
    const u32 index = turn * GROUP_SIZE + thread, before = index % PACK_CHUNKS * DST_CHUNK;
    const Target target = targets[index / PACK_CHUNKS];
    UNROLL for (int plane = 0; plane < DST_PLANES; ++plane) {
      store_chunk(dst, target.at + before + plane * plane_step,
                  &staged[1 + plane * SLOTS * PACK_CHUNKS + index], target.is_first & (before == 0),
                  target.room - (int)before, 0);
    }
  }
}
