#pragma once

#include "core/step.h"

namespace gemmserve::GEMMSERVE_LAYER {

// For a Conv of one group. Null unless the kernel can read the image where it is.
Step* make_bordered(const Fields& fields, const Isa& isa);

}  // namespace gemmserve::GEMMSERVE_LAYER
