#pragma once

#include "core/step.h"

namespace gemmserve::GEMMSERVE_LAYER {

// For a Conv in which each output channel reads one input channel.
Step* make_depthwise(const Fields& fields, const Isa& isa);

}  // namespace gemmserve::GEMMSERVE_LAYER
