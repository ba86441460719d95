// The shape of a copy, reduced to its simplest form.
#pragma once

#include "copy/basics.h"
#include "copy/small_vector.h"

namespace restride {

constexpr Size kLongRun = 1024;  // bytes that hardware prefetchers follow by themselves

constexpr Size kWidestUnit = 512;  // longer dense runs are worth a loop of their own

inline Size divide_up(Size value, Size by) { return (value + by - 1) / by; }

inline Size round_up(Size value, Size multiple) { return divide_up(value, multiple) * multiple; }

struct Axis {
  Size extent;
  Size src, dst, scale, shift;  // strides in bytes
};

// A place in each operand, in bytes.
struct Offsets {
  Size src, dst, scale, shift;

  void move(const Axis& axis, Size by) {
    src += by * axis.src, dst += by * axis.dst, scale += by * axis.scale, shift += by * axis.shift;
  }
};

// Turns an axis round, and moves `first` to its other end.
inline void reverse(Axis& axis, Offsets& first) {
  first.move(axis, axis.extent - 1);
  axis = {axis.extent, -axis.src, -axis.dst, -axis.scale, -axis.shift};
}

// What moves as one piece: an element, or a short run that is dense on both sides.
struct Unit {
  Size src, dst;      // bytes
  Size elements;      // for the cast; bytes when there is none
  Size scale, shift;  // strides from element to element
};

struct Layout {
  SmallVector<Axis> axes;  // the destination's fastest first; its strides are positive
  Unit unit;
  bool is_cast;
  Size factor_size;  // of a scale or a shift; 0 without them
  Offsets origin{};  // of the first unit, from the first element as given

  Size units() const;
  bool is_dense() const;
};

// No extent may be zero. Without a cast, the element's type is forgotten: it is just bytes.
Layout simplify(const SmallVector<Axis>& axes, Size src_size, Size dst_size, bool is_cast,
                Size factor_size);

// A quick proof that no two destination elements share a byte. False means "not sure".
bool has_distinct_destination(const Layout& layout);

// A quick proof that the two sides share no byte. False means "not sure".
bool are_apart(const Layout& layout, const char* dst, const char* src);

// True if each element of the destination is the very bytes of its own source element, as in
// `x *= 2`. The engine takes such a copy with no temporary, if the destination is distinct.
bool is_in_place(const Layout& layout, const char* dst, const char* src);

}  // namespace restride
