// Many copies as one piece of work. Their sum decides on threads, prefetching and streaming, as
// the size of one copy would.
#pragma once

#include "python/operand.h"

namespace restride::python {

// A part takes three words, and shares its layout with the part before it if they are alike.
class Batch {
 public:
  void reserve(size_t parts) { parts_.reserve(parts); }
  size_t size() const { return parts_.size(); }

  // True if the layout is not that of the part before.
  bool add(const SmallVector<Axis>& axes, ElementType from, ElementType to, CastOptions options,
           char* dst, const char* src, const char* scale = nullptr, const char* shift = nullptr);

  // For a destination that is allocated after it is added. Its dtype is left as it is.
  void describe_dst(size_t part, Operand& dst) const;
  Size dst_bytes(size_t part) const;
  void set_dst(size_t part, char* dst) { parts_[part].dst = dst; }

  // No destination may overlap another array, unless its own copy is in place. `filled` is the
  // start of one block that the parts fill between them, if there is one.
  void run(char* filled = nullptr) const;

 private:
  struct Shared {
    ElementType from, to;
    CastOptions options;
    size_t first_axis;
    int ndim;
    Size count;

    Size traffic() const { return count * (from.size + to.size); }
  };
  struct Part {
    char* dst;
    const char* src;
    size_t shared;
  };

  // Runs those of the parts whose traffic is from `least` to below `most`.
  void run_range(size_t first, size_t last, Size least, Size most, const Settings& chosen) const;

  std::vector<Part> parts_;
  std::vector<std::pair<const char*, const char*>> factors_;
  std::vector<Shared> shared_;
  std::vector<Axis> axes_;
  Size written_ = 0, traffic_ = 0;
};

}  // namespace restride::python
