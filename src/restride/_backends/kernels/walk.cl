// Where a launch's blocks lie. walk.py packs these structs.

// What only a program with a table of factors has: the table, and places and steps in it.
// OpenCL C 1.2 has no variadic macros, so the argument of IF_TABLE has no comma.
#if HAS_TABLE
#define IF_TABLE(code) code
#define TABLE_PARAMETER(qualifier) GLOBAL const u8* qualifier table,
#define TABLE_ARGUMENT table,
#else
#define IF_TABLE(code)
#define TABLE_PARAMETER(qualifier)
#define TABLE_ARGUMENT
#endif

// A block spans two axes: x, along which the destination is densest, and y. On a GPU, each
// of its pixels may have a few channels.
typedef struct {
  i64 dst_stride, src_stride;
  IF_TABLE(i64 scale_stride; i64 shift_stride;)
  u32 extent, block;
} Side;

// One digit of a block's number. The first two count blocks along x and y.
typedef struct {
  i64 dst_stride, src_stride;
  IF_TABLE(i64 scale_stride; i64 shift_stride;)
  u32 extent, reciprocal;
} Digit;

typedef struct {
  i64 dst_offset, src_offset;
  IF_TABLE(i64 scale_offset; i64 shift_offset;)
  i64 src_start, src_size;  // the span of the source, from an aligned byte
  Side x, y, channel;
  u32 blocks, blocks_per_group, rank, padding;
  Digit digits[MOST_DIGITS];
} Walk;

// Where the arrays start in their buffers. Kept out of the walk, so that one walk serves them all.
typedef struct {
  i64 dst, src;
#if WORK_WIDTH
  i64 scale, shift;  // without a table, the bits of the factors themselves
#endif
} Offsets;

typedef struct {
  i64 dst, src;
  int width, height;   // along x and y; smaller at the edges
  int rest, is_first;  // the elements from its start to the end of x; whether x starts with it
  IF_TABLE(i64 scale; i64 shift;)
} Block;

#define COPY_KERNEL(name)                                                  \
  KERNEL void name(GLOBAL u8* RESTRICT dst, GLOBAL const u8* RESTRICT src, \
                   TABLE_PARAMETER(RESTRICT) LARGE_PARAMETER(Walk) given_walk,        \
                   const Offsets offsets)

// In a kernel: its walk, a block by its number, and the factors of the element at (x, y) in one.
#define WALK POINTER_TO(given_walk)
#define BLOCK(number) locate(WALK, offsets, number)
#define FACTORS(block, x, y) read_factors(TABLE_ARGUMENT WALK, offsets, block, x, y)

INLINE Factors read_factors(TABLE_PARAMETER() CONSTANT Walk* walk, Offsets offsets, Block block,
                            i64 x, i64 y) {
  Factors factors = {0, 0};
#if HAS_TABLE
  const i64 scale = block.scale + x * walk->x.scale_stride + y * walk->y.scale_stride;
  const i64 shift = block.shift + x * walk->x.shift_stride + y * walk->y.shift_stride;
  factors.scale = *(GLOBAL const WORK*)(table + scale);
  factors.shift = *(GLOBAL const WORK*)(table + shift);
#elif WORK_WIDTH
  factors.scale = (WORK)offsets.scale;
  factors.shift = (WORK)offsets.shift;
#endif
  return factors;
}

INLINE int do_factors_vary(Side side) {
  return 0 IF_TABLE(| (side.scale_stride != 0) | (side.shift_stride != 0));
}

INLINE int ceil_log2(u32 x) { return 31 - leading_zeros32(2 * x - 1); }

// Moves `block` along a digit, which it takes off `number`. Exact for numbers under 2**31.
INLINE u32 take_digit(Block* block, u32* number, Digit digit) {
  const u32 rest = (u32)(((u64)*number * digit.reciprocal) >> 31) >> ceil_log2(digit.extent);
  const u32 index = *number - rest * digit.extent;
  *number = rest;
  block->dst += index * digit.dst_stride;
  block->src += index * digit.src_stride;
  IF_TABLE(block->scale += index * digit.scale_stride;)
  IF_TABLE(block->shift += index * digit.shift_stride;)
  return index;
}

INLINE Block locate(CONSTANT Walk* walk, Offsets offsets, u32 number) {
  Block block;
  block.dst = offsets.dst + walk->dst_offset;
  block.src = offsets.src + walk->src_offset;
  IF_TABLE(block.scale = offsets.scale + walk->scale_offset;)
  IF_TABLE(block.shift = offsets.shift + walk->shift_offset;)
  const u32 x = take_digit(&block, &number, walk->digits[0]) * walk->x.block;
  const u32 y = take_digit(&block, &number, walk->digits[1]) * walk->y.block;
  NO_UNROLL for (u32 i = 2; i < walk->rank; ++i) take_digit(&block, &number, walk->digits[i]);
  block.rest = (int)(walk->x.extent - x);
  block.is_first = x == 0;
  block.width = LESSER((int)walk->x.block, block.rest);
  block.height = (int)LESSER(walk->y.block, walk->y.extent - y);
  return block;
}
