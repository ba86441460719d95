// Moves of units of any size: gathers, strided loads and plain stores.
#pragma once

#include "copy/kernels/sweep.h"

namespace restride {
namespace {

template <int kBytes>
struct MoveExactly {
  static constexpr bool kIsShort = true;
  static constexpr Size size() { return kBytes; }
  RESTRIDE_INLINE void operator()(char* to, const char* from) const {
    __builtin_memcpy(to, from, kBytes);
  }
};

// Between kBytes and twice that: two moves that overlap.
template <int kBytes>
struct MoveBothEnds {
  static constexpr bool kIsShort = kBytes < 16;
  Size bytes;
  Size size() const { return bytes; }
  RESTRIDE_INLINE void operator()(char* to, const char* from) const {
    constexpr int kPart = kBytes < kVector ? kBytes : kVector;
    RESTRIDE_UNROLL
    for (Size i = 0; i < 2 * kBytes; i += kPart) {
      const Size at = i < kBytes ? i : bytes - 2 * kBytes + i;
      store(to + at, load<Bytes<kPart>>(from + at));
    }
  }
};

// More than a line. All stores but the first and last are aligned.
struct MoveVectors {
  static constexpr bool kIsShort = false;
  Size bytes;
  RESTRIDE_INLINE void operator()(char* to, const char* from) const {
    if (bytes >= 2 * kPage) return void(__builtin_memcpy(to, from, bytes));
    const auto move = [=](Size at) { store(to + at, load<Bytes<kVector>>(from + at)); };
    move(0);
    Size at = kVector - reinterpret_cast<std::uintptr_t>(to) % kVector;
    RESTRIDE_ROLLED
    for (; at + 2 * kVector < bytes; at += 2 * kVector) move(at), move(at + kVector);
    move(lesser(at, bytes - kVector));
    move(bytes - kVector);
  }
};

template <class Visit>
RESTRIDE_INLINE void for_each_step(Loop loop, char* dst, const char* src, Visit visit) {
  for (; loop.count > 0; --loop.count, dst += loop.dst, src += loop.src) visit(dst, src);
}

struct MoveLines {
  Size bytes;
  Size size() const { return bytes; }
  template <class PerLine>
  RESTRIDE_INLINE void operator()(char* to, const char* from, PerLine per_line) const {
    const auto move_line = [&](Size at) {
      per_line(to + at, from + at);
      copy_line(to + at, from + at);
    };
    for (Size at = 0; at < bytes - kLine; at += kLine) move_line(at);
    move_line(bytes - kLine);
  }
};

// Calls `loop` with the cheapest way to move that many bytes, at most a line.
template <class Loop>
RESTRIDE_INLINE void with_move(Size bytes, Loop loop) {
  if (bytes >= 32) return loop(MoveBothEnds<32>{bytes});
  if (bytes > 16) return loop(MoveBothEnds<16>{bytes});
  if (bytes == 16) return loop(MoveExactly<16>{});
  if (bytes > 8) return loop(MoveBothEnds<8>{bytes});
  if (bytes == 8) return loop(MoveExactly<8>{});
  if (bytes > 4) return loop(MoveBothEnds<4>{bytes});
  if (bytes == 4) return loop(MoveExactly<4>{});
  if (bytes == 3) return loop(MoveExactly<3>{});
  if (bytes == 2) return loop(MoveExactly<2>{});
  loop(MoveExactly<1>{});
}

void gather(char* out, const char* src, Size count, Size unit, const GatherTable& table,
            Sweep& sweep, Size out_lead) {
  const Size* const offsets = table.offsets;
  const Size length = table.length, step = table.step;
  const auto fetch = [=](char* to, const char*) { prefetch(to + out_lead); };
  for (Size done = 0; done < count; done += length, src += step, out += length * unit) {
    const Size units = lesser(length, count - done);
    if (unit >= kLine) {
      for (Size i = 0; i < units; ++i) {
        keep_pace(sweep, unit);
        MoveLines{unit}(out + i * unit, src + offsets[i], fetch);
      }
      continue;
    }
    with_move(unit, [=, &sweep](auto move) {
      constexpr Size kRound = 16;
      const Size size = move.size();
      Size i = 0;
      for (; i + kRound <= units; i += kRound) {
        keep_pace(sweep, kRound * size);
        for (Size at = 0; at < kRound * size; at += kLine) prefetch(out + i * size + out_lead + at);
        RESTRIDE_UNROLL
        for (Size j = 0; j < kRound; ++j) move(out + (i + j) * size, src + offsets[i + j]);
      }
      for (; i < units; ++i) move(out + i * size, src + offsets[i]);
    });
  }
}

void load_units(char* out, const char* src, Size step, Size count, Size unit) {
  if (unit >= kLine) {
    for (Size i = 0; i < count; ++i) {
      MoveLines{unit}(out + i * unit, src + i * step, [](char*, const char*) {});
    }
    return;
  }
  with_move(unit, [=](auto move) {
    for (Size i = 0; i < count; ++i) move(out + i * move.size(), src + i * step);
  });
}

void store_runs(const Runs& runs, const char* data, Leads leads) {
  char* const dst = runs.dst;
  const Size step = runs.step, count = runs.count, bytes = runs.bytes;
  const auto fetch = [=](char* to, const char* from) {
    prefetch(from + leads.src);
    prefetch(to + leads.dst);
  };
  if (bytes >= kLine) {
    for (Size i = 0; i < count; ++i) MoveLines{bytes}(dst + i * step, data + i * bytes, fetch);
    return;
  }
  with_move(bytes, [=](auto move) {
    for (Size i = 0; i < count;) {
      // Dense data needs no prefetch for each unit.
      fetch(dst + i * step, data + i * move.size());
      const Size end = lesser(count, i + (step > 0 && step <= 8 ? 8 : 1));
      for (; i < end; ++i) move(dst + i * step, data + i * move.size());
    }
  });
}

}  // namespace
}  // namespace restride
