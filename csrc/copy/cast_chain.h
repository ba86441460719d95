// A cast between any two element types, as a few kernels in a row.
#pragma once

#include "copy/kernels.h"

namespace restride {

class CastChain {
 public:
  // Scalar::Bytes goes only to Scalar::Bytes of the same size. Only real types are scaled.
  CastChain(ElementType from, ElementType to, CastOptions options, const CastKernels& kernels);

  // True when the bytes stay as they are.
  bool empty() const { return length_ == 0; }

  Size src_size() const { return src_size_; }
  Size dst_size() const { return dst_size_; }

  // Casts dense runs that are apart or the very same, and touches nothing outside them. The chain
  // must not be empty, and the caller holds a DefaultFloatMode. Only whole blocks that start on a
  // line are streamed.
  void run(char* dst, const char* src, Size count, Leads leads = {}, Factors scale = {},
           Factors shift = {}) const;

 private:
  struct Step {
    CastKernel kernel;
    Size parts;  // values to an element: 2 while it is complex
    double limit;
    bool rounds, scales;
  };

  void add(CastKernel kernel, Size parts, double limit = 0, bool rounds = false,
           bool scales = false);
  void add_swap(ElementType type, const CastKernels& kernels);
  void add_real_cast(Scalar from, Scalar to, Size parts, CastOptions options,
                     const CastKernels& kernels);
  void add_common_cast(Scalar from, Scalar to, Size parts, CastOptions options,
                       const CastKernels& kernels);
  void run_part(char* dst, const char* src, Size count, Factors scale, Factors shift) const;
  void run_steps(char* dst, const char* src, Size count, Leads leads, Factors scale,
                 Factors shift) const;
  void run_blocks(char* dst, const char* src, Size count, Leads leads, Factors scale,
                  Factors shift) const;

  Step steps_[8];
  int length_ = 0;
  Size src_size_, dst_size_, widest_;  // bytes in an element
};

// While it lives, this thread rounds to nearest and keeps subnormals, whatever another library
// has asked of the processor.
class DefaultFloatMode {
 public:
  DefaultFloatMode();
  ~DefaultFloatMode();
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  std::uint64_t saved_;
};

}  // namespace restride
