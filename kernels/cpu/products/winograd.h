#pragma once

#include "core/step.h"

namespace gemmserve::GEMMSERVE_LAYER {

// For a Conv of one group. Null unless Winograd's method is exact, is quicker, and has room.
Step* make_winograd(const Fields& fields, const Isa& isa);

}  // namespace gemmserve::GEMMSERVE_LAYER
