// For small copies on a GPU, and for any that suit no other kernel. A block is one element.

COPY_KERNEL(copy_elements) {
  const u32 first = GROUP_ID * (TURNS * GROUP_SIZE) + LOCAL_ID;
  Src elements[TURNS];
  Factors factors[TURNS];
  i64 targets[TURNS];
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    // Threads past the end load the last block again, so that no branch separates the loads.
    const Block block = BLOCK(LESSER(first + turn * GROUP_SIZE, WALK->blocks - 1));
    elements[turn] = load(src + block.src);
    factors[turn] = FACTORS(block, 0, 0);
    targets[turn] = block.dst;
  }
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    const Dst element = cast(elements[turn], factors[turn]);
    if (first + turn * GROUP_SIZE < WALK->blocks) store(dst + targets[turn], element);
  }
}
