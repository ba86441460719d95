// Chooses between the kinds of plan for a large copy, and remembers the recent ones.
#pragma once

#include <memory>
#include <variant>

#include "copy/bands.h"
#include "copy/box_plan.h"
#include "copy/matrix_plan.h"
#include "copy/pieces.h"

namespace restride {

using Plan = std::variant<PiecePlan, BandPlan, MatrixPlan, BoxPlan>;

// The addresses are those of the layout's first unit. Any thread may call this, and none waits.
std::shared_ptr<const Plan> plan_for(const Layout& layout, const char* dst, const char* src,
                                     const Kernels& kernels, const Tuning& tuning);

}  // namespace restride
