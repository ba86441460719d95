// The kernels that this processor can run, and the sizes that the planner derives from it.
#pragma once

#include <string_view>
#include <vector>

#include "copy/kernels.h"

namespace restride {

// Slowest first.
const std::vector<const Kernels*>& supported_kernels();
// Null if this processor cannot run them.
const Kernels* find_kernels(std::string_view name);

// All sizes are in bytes.
struct Tuning {
  Size line, page;      // as the system gives them
  Size small_copy;      // up to here plain loops beat planning
  Size piece;           // and work on this much at a time
  Size cached_copy;     // up to here both sides may be in the core's own cache already
  Size unfetched_copy;  // up to here they are near enough to need no prefetching
  Size streamed_copy;   // from here on a result would leave the cache before anyone reads it
  Size thread_share;    // the least traffic that pays for waking a thread
  Size smallest_tile, largest_tile;
  Size src_run;          // a tile reads runs this long,
  Size dst_run;          // and writes runs this long,
  Size short_dst_run;    // or this long when it streams them or stays in the cache
  Size aliased_dst_run;  // or this long when it streams them a large power of two apart
  Size transpose_share;  // percent of the fetching that transposes do; streamed stores do the rest
  Size band;             // the least that a band streams to each column; 0 for no bands
  Size strip;            // source that one kernel call packs
  Size prefetch_lead;
  Size streams_long_runs;  // 0 where ordinary stores write a sequence faster
};

struct TuningField {
  const char* name;
  Size Tuning::* value;
};
inline constexpr TuningField kTuningFields[] = {
    {"line", &Tuning::line},
    {"page", &Tuning::page},
    {"small_copy", &Tuning::small_copy},
    {"piece", &Tuning::piece},
    {"cached_copy", &Tuning::cached_copy},
    {"unfetched_copy", &Tuning::unfetched_copy},
    {"streamed_copy", &Tuning::streamed_copy},
    {"thread_share", &Tuning::thread_share},
    {"smallest_tile", &Tuning::smallest_tile},
    {"largest_tile", &Tuning::largest_tile},
    {"src_run", &Tuning::src_run},
    {"dst_run", &Tuning::dst_run},
    {"short_dst_run", &Tuning::short_dst_run},
    {"aliased_dst_run", &Tuning::aliased_dst_run},
    {"transpose_share", &Tuning::transpose_share},
    {"band", &Tuning::band},
    {"strip", &Tuning::strip},
    {"prefetch_lead", &Tuning::prefetch_lead},
    {"streams_long_runs", &Tuning::streams_long_runs},
};

Tuning detect_tuning();

}  // namespace restride
