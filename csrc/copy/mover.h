// Moves the bytes of any layout by plain loops around one kernel. Choosing it takes nanoseconds.
#pragma once

#include "copy/kernels.h"
#include "copy/layout.h"

namespace restride {

class Mover {
 public:
  // The loops come in any order, and their destination strides are positive.
  void choose(const SmallVector<Loop>& loops, Size unit, const Kernels& kernels);

  void run(char* dst, const char* src) const {
    run(dst + origin_.dst, src + origin_.src, outer_.size());
  }

  const char* method() const;
  double cycles_per_byte() const;  // an estimate
  bool regroups_long_rows() const {
    return kind_ == Kind::Channels && block_.loops[1].count * block_.unit >= kLongRun / 2;
  }
  bool revisits_lines() const {
    return kind_ == Kind::Transpose || (kind_ == Kind::Plain && block_.unit < kLine);
  }

 private:
  bool choose_transpose(const Kernels& kernels);
  bool choose_shuffle(const Kernels& kernels);
  void choose_plain_moves(const Kernels& kernels);
  Loop take(int index);
  void run(char* dst, const char* src, int depth) const;

  SmallVector<Loop> outer_;  // around the block, fastest first
  Block block_;
  BlockKernel kernel_;
  enum class Kind { Plain, Transpose, Channels, Windows } kind_;
  Offsets origin_;
};

}  // namespace restride
