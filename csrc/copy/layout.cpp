#include "copy/layout.h"

#include <cstdlib>

namespace restride {
namespace {

void merge_neighbours(SmallVector<Axis>& axes) {
  int kept = 0;
  for (const Axis& axis : axes) {
    Axis& inner = axes[kept ? kept - 1 : 0];
    const auto continues = [&](Size Axis::* stride) {
      return axis.*stride == inner.*stride * inner.extent;
    };
    if (kept && continues(&Axis::src) && continues(&Axis::dst) && continues(&Axis::scale) &&
        continues(&Axis::shift)) {
      inner.extent *= axis.extent;
    } else if (Axis& place = axes[kept++]; &place != &axis) {
      place = axis;
    }
  }
  axes.truncate(kept);
}

}  // namespace

Size Layout::units() const {
  Size count = 1;
  for (const Axis& axis : axes) count *= axis.extent;
  return count;
}

bool Layout::is_dense() const {
  return axes.size() == 1 && axes[0].src == unit.src && axes[0].dst == unit.dst;
}

Layout simplify(const SmallVector<Axis>& axes, Size src_size, Size dst_size, bool is_cast,
                Size factor_size) {
  Layout layout;
  layout.is_cast = is_cast;
  layout.factor_size = factor_size;
  Unit& unit = layout.unit;
  unit = is_cast ? Unit{src_size, dst_size, 1, 0, 0} : Unit{1, 1, 1, 0, 0};
  if (!is_cast && src_size > 1) layout.axes.push_back({src_size, 1, 1, 0, 0});
  for (int i = axes.size() - 1; i >= 0; --i) {
    Axis axis = axes[i];
    if (axis.extent == 1) continue;
    if (axis.dst < 0) reverse(axis, layout.origin);
    layout.axes.push_back(axis);
  }
  layout.axes.sort_by([](const Axis& axis) { return axis.dst; });
  merge_neighbours(layout.axes);
  if (layout.axes.empty()) layout.axes.push_back({1, unit.src, unit.dst, 0, 0});

  const Axis inner = layout.axes[0];
  if (layout.axes.size() > 1 && inner.src == unit.src && inner.dst == unit.dst &&
      inner.extent * std::max(unit.src, unit.dst) <= kWidestUnit) {
    unit = {unit.src * inner.extent, unit.dst * inner.extent, inner.extent, inner.scale,
            inner.shift};
    layout.axes.pop_front();
  }
  return layout;
}

bool has_distinct_destination(const Layout& layout) {
  Size span = layout.unit.dst;
  for (const Axis& axis : layout.axes) {
    if (axis.dst < span) return false;
    span += (axis.extent - 1) * axis.dst;
  }
  return true;
}

bool are_apart(const Layout& layout, const char* dst, const char* src) {
  const auto dst_low = reinterpret_cast<std::uintptr_t>(dst) + layout.origin.dst;
  auto src_low = reinterpret_cast<std::uintptr_t>(src) + layout.origin.src;
  auto dst_high = dst_low + layout.unit.dst, src_high = src_low + layout.unit.src;
  for (const Axis& axis : layout.axes) {
    dst_high += (axis.extent - 1) * axis.dst;
    (axis.src < 0 ? src_low : src_high) += (axis.extent - 1) * axis.src;
  }
  return dst_high <= src_low || src_high <= dst_low;
}

bool is_in_place(const Layout& layout, const char* dst, const char* src) {
  const auto is_shared = [](const Axis& axis) { return axis.src == axis.dst; };
  return dst + layout.origin.dst == src + layout.origin.src && layout.unit.src == layout.unit.dst &&
         std::all_of(layout.axes.begin(), layout.axes.end(), is_shared);
}

}  // namespace restride
