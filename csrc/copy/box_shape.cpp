#include "copy/box_shape.h"

#include <cstdlib>

namespace restride {

// A line of each source run stays in the first-level cache, and the page of each destination run
// in the TLB.
constexpr Size kMostSrcRuns = 128, kMostDstRuns = 768;

Footprint footprint_of(const TileAxes& axes, const AxisList& order, Stride stride, Size unit) {
  Footprint footprint{{}, {}, stride, unit, unit, 1, -1};
  bool is_open = true;
  for (int i : order) {
    const TileAxis& axis = axes[i];
    const Size step = std::abs(axis.*stride);
    if (step == 0) continue;
    is_open = is_open && step <= footprint.run_bytes + kLine;
    if (is_open) {
      if (axis.block > 1) footprint.span.push_back(i);
      footprint.run_bytes += (axis.block - 1) * step;
      is_open = axis.is_whole();
      if (!is_open) footprint.growth_axis = i;
    } else if (axis.block > 1) {
      footprint.rows.push_back(i);
      footprint.runs *= axis.block;
    }
  }
  return footprint;
}

AxisList order_by(const TileAxes& axes, Stride stride) {
  AxisList order;
  for (int i = 0; i < axes.size(); ++i) order.push_back(i);
  order.sort_by([&](int i) { return std::size_t(std::abs(axes[i].*stride)) - 1; });
  return order;
}

Size units_in(const TileAxes& axes, const AxisList& list) {
  Size units = 1;
  for (int i : list) units *= axes[i].block;
  return units;
}

TileAxes choose_tile(const Layout& layout, Size dst_run, const Tuning& tuning) {
  TileAxes axes;
  for (const Axis& axis : layout.axes) {
    axes.push_back({axis.extent, 1, axis.src, axis.dst, axis.scale, axis.shift, axis.src, 0, 0});
  }
  const Unit& unit = layout.unit;
  const AxisList src_order = order_by(axes, &TileAxis::src);
  const AxisList dst_order = order_by(axes, &TileAxis::dst);

  // Each round doubles one block: that of the side whose runs are shorter.
  for (;;) {
    const Footprint src = footprint_of(axes, src_order, &TileAxis::src, unit.src);
    const Footprint dst = footprint_of(axes, dst_order, &TileAxis::dst, unit.dst);
    const Size units = units_in(axes, dst_order);
    const Size bytes = std::max(src.lines() * kLine, units * unit.src);
    const bool src_wants =
        src.growth_axis >= 0 && src.run_bytes < tuning.src_run * 3 / 4 && dst.runs < kMostDstRuns;
    const bool dst_wants =
        dst.growth_axis >= 0 && dst.run_bytes < dst_run &&
        (src.runs < kMostSrcRuns || (dst.growth_axis == 0 && axes[0].extent * unit.dst < dst_run));

    int chosen = -1;
    if (dst_wants && (!src_wants || dst.run_bytes <= src.run_bytes)) {
      chosen = dst.growth_axis;
    } else if (src_wants) {
      chosen = src.growth_axis;
    } else if (src.runs > 1 && dst_run >= tuning.dst_run && dst.growth_axis >= 0 && dst.runs > 4 &&
               bytes < 4 * tuning.smallest_tile) {
      chosen = dst.growth_axis;  // ordinary stores to many runs like them longer still
    } else if (std::max(bytes, units * unit.dst) < (src.runs <= 4 ? 2 : 1) * tuning.smallest_tile) {
      for (int i = axes.size() - 1; i >= 0; --i) chosen = axes[i].is_whole() ? chosen : i;
    }
    if (chosen < 0 || (units > 1 && bytes * 3 / 2 > tuning.largest_tile)) break;

    // Taking all of an axis beats leaving a sliver of it for another tile.
    TileAxis& axis = axes[chosen];
    axis.block = axis.extent <= 3 * axis.block ? axis.extent : 2 * axis.block;
  }
  // A short tile would prefetch only the start of the next one.
  if (TileAxis& fastest = axes[0]; fastest.block >= 8 * kLine) {
    fastest.block =
        std::min(fastest.extent, ((fastest.extent - 1) / fastest.tiles() / kLine + 1) * kLine);
  }
  return axes;
}

}  // namespace restride
