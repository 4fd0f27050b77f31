#pragma once

#include "backend/cuda/context.h"

// The ops of speculation. Their launches depend on the batch's extents and rounds alone, so they
// may be captured.
namespace lockstep::cuda {

void run(const Context& context, const op::PlaceChains& op);
void run(const Context& context, const op::Accept& op);

}  // namespace lockstep::cuda
