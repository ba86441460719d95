// What the threads of one copy share, and the memory that each has for itself.
#pragma once

#include "copy/cast_chain.h"
#include "copy/tuning.h"

namespace restride {

struct Task {
  const CastChain& cast;
  const Kernels& kernels;
  const Tuning& tuning;
  // The first unit of each operand.
  char* dst;
  const char *src, *scale, *shift;
  Size factor_size;  // of a scale or a shift; 0 without them
};

// Hands out parts of a thread's scratch memory. Without any, it only adds up their sizes.
class Scratch {
 public:
  explicit Scratch(char* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(Size count) {
    const Size start = size_ + kSlack;
    size_ = start + (count * sizeof(T) + kLine - 1) / kLine * kLine + kSlack;
    return memory_ ? reinterpret_cast<T*>(memory_ + start) : nullptr;
  }

  // A store that crosses a page waits for all streamed ones. `place_on_page` picks the crossing.
  char* take_strip(Size bytes) { return take<char>(bytes + kPage); }

  Size size() const { return size_; }  // a multiple of kLine

 private:
  char* const memory_;
  Size size_ = 0;
};

// Where to start in a strip, so that the byte at `offset` starts a page.
inline char* place_on_page(char* strip, Size offset = 0) {
  return strip + (-(reinterpret_cast<std::uintptr_t>(strip) + offset) & (kPage - 1));
}

}  // namespace restride
