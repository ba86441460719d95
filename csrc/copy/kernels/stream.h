// Stores past the cache. Those are fast only for whole lines, so a run's tail is held back until
// the run that continues it arrives.
#pragma once

#include "copy/kernels/row_sweep.h"

namespace restride {
namespace {

using Piece = Bytes<kVector>;

RESTRIDE_INLINE Size offset_in_line(const char* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kLine;
}

void write_partial(const PartialLine& partial) {
  if (partial.begin == partial.end) return;
  __builtin_memcpy(partial.begin, partial.bytes + offset_in_line(partial.begin),
                   partial.end - partial.begin);
}

void spill(const PartialLine& partial, SpillQueue& spills) {
  __builtin_prefetch(partial.begin, 1);
  PartialLine& oldest = spills.lines[spills.next++ % SpillQueue::kLength];
  write_partial(oldest);
  oldest = partial;
}

// The kLine bytes from kLine - n on are a mask of n leading bytes.
struct LeadingOnes {
  u8 bytes[2 * kLine];
  constexpr LeadingOnes() : bytes{} {
    for (Size i = 0; i < kLine; ++i) bytes[i] = 0xFF;
  }
};
constexpr LeadingOnes kLeadingOnes;

// Part of a line that starts with the bytes held back, and goes on with the data.
RESTRIDE_INLINE Piece joined(const PartialLine& partial, Size held, const char* data, Size at) {
  const auto is_held = load<Vector<i8, kVector>>(kLeadingOnes.bytes + kLine - held + at);
  return is_held < 0 ? load<Piece>(partial.bytes + at) : load<Piece>(data + at);
}

// The usual case, in few instructions: whole lines' worth, of a run that is under way.
RESTRIDE_INLINE bool continue_run(char* dst, const char* data, Size bytes, PartialLine& partial) {
  const Size held = offset_in_line(dst);
  char* const line = dst - held;
  if (partial.end != dst || partial.begin != line) return false;
  data -= held;
  RESTRIDE_UNROLL
  for (Size i = 0; i < kLine; i += kVector)
    store_past_cache(line + i, joined(partial, held, data, i));
  RESTRIDE_ROLLED
  for (Size at = kLine; at < bytes; at += kLine) stream_line(line + at, data + at);
  copy_line(partial.bytes, data + bytes);
  partial.begin = line + bytes, partial.end = dst + bytes;
  return true;
}

RESTRIDE_INLINE void stream_run(char* dst, const char* data, Size bytes, PartialLine& partial,
                                SpillQueue& spills) {
  if (partial.end != dst) {
    if (partial.begin != partial.end) spill(partial, spills);
    partial.begin = dst;
  }
  const Size held = offset_in_line(dst);
  char* const end = dst + bytes;
  char* line = dst - held;
  data -= held;
  if (held) {
    const bool is_whole = partial.begin == line && end - line >= kLine;
    RESTRIDE_UNROLL
    for (Size i = 0; i < kLine; i += kVector) {
      const Piece piece = joined(partial, held, data, i);
      is_whole ? store_past_cache(line + i, piece) : store(partial.bytes + i, piece);
    }
    if (!is_whole) {
      partial.end = lesser(end, line + kLine);
      if (end - line < kLine) return;
      spill(partial, spills);
    }
    line += kLine, data += kLine;
  }
  RESTRIDE_ROLLED
  for (; end - line >= kLine; line += kLine, data += kLine) stream_line(line, data);
  partial.begin = line;
  partial.end = end;
  if (line != end) {
    RESTRIDE_UNROLL
    for (Size i = 0; i < kLine; i += kVector) store(partial.bytes + i, load<Piece>(data + i));
  }
}

template <class AnySweep>
void stream_runs(const Runs& runs, const char* data, PartialLine* partial, Size partial_step,
                 SpillQueue& spills, AnySweep& sweep) {
  constexpr Size kStretch = 8 * kLine;  // between two turns of the sweep
  const auto [dst, step, bytes, count] = runs;
  if (bytes >= 2 * kStretch) {
    for (Size i = 0; i < count; ++i) {
      char* const run = dst + i * step;
      for (Size at = 0, end; at < bytes; at = end) {
        end = lesser(bytes, at + kStretch - offset_in_line(run + at));
        keep_pace(sweep, end - at);
        stream_run(run + at, data + i * bytes + at, end - at, partial[i * partial_step], spills);
      }
    }
    return;
  }
  const bool is_whole_lines = (offset_in_line(dst) | step | bytes) % kLine == 0;
  for (Size i = 0; i < count;) {
    const Size end = lesser(count, i + (bytes < 4 * kLine ? 4 : 1));
    keep_pace(sweep, (end - i) * bytes);
    for (; is_whole_lines && i < end; ++i) {
      RESTRIDE_ROLLED
      for (Size at = 0; at < bytes; at += kLine)
        stream_line(dst + i * step + at, data + i * bytes + at);
    }
    for (; i < end; ++i) {
      PartialLine& held = partial[i * partial_step];
      if (bytes % kLine == 0 && continue_run(dst + i * step, data + i * bytes, bytes, held))
        continue;
      stream_run(dst + i * step, data + i * bytes, bytes, held, spills);
    }
  }
}

void start_stream(PartialLine* partial, Size count, SpillQueue& spills) {
  for (Size i = 0; i < count; ++i) partial[i].begin = partial[i].end = nullptr;
  for (PartialLine& line : spills.lines) line.begin = line.end = nullptr;
  spills.next = 0;
}

void finish_stream(PartialLine* partial, Size count, SpillQueue& spills) {
  for (Size i = 0; i < count; ++i) {
    if (partial[i].begin != partial[i].end) spill(partial[i], spills);
  }
  for (const PartialLine& line : spills.lines) write_partial(line);
  fence_streamed_stores();
}

}  // namespace
}  // namespace restride
