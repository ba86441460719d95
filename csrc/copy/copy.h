// The engine's entry point.
#pragma once

#include <string>

#include "copy/cast_chain.h"
#include "copy/layout.h"
#include "copy/task.h"
#include "copy/tuning.h"

namespace restride {

struct Settings {
  const Kernels* kernels = supported_kernels().back();
  Tuning tuning = detect_tuning();
  int threads = 1;
  bool follows_affinity = true;  // never use more threads than the caller has CPUs
};

int usable_threads(const Settings& settings);

// One strided copy with its cast. No extent may be zero.
class Copy {
 public:
  Copy(const SmallVector<Axis>& axes, ElementType from, ElementType to, CastOptions options,
       const Settings& settings);

  const Layout& layout() const { return layout_; }

  // Bytes read and written.
  Size traffic() const { return units_ * (layout_.unit.src + layout_.unit.dst); }

  // The two sides must share no byte, unless the copy `is_in_place`. Nor may two elements of the
  // destination. Throws std::bad_alloc, before it writes anything.
  void run(char* dst, const char* src, const char* scale = nullptr,
           const char* shift = nullptr) const;

  std::string describe() const;

 private:
  enum class Route { Dense, Pieces, Planned };
  Route route() const;
  int threads() const;
  template <class AnyPlan>
  void run_plan(const Task& task, const AnyPlan& plan) const;

  const Settings settings_;
  const CastChain cast_;
  const Layout layout_;
  const Size units_;
};

}  // namespace restride
