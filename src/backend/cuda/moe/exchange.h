#pragma once

#include "backend/cuda/context.h"

// The two ends of a counted expert exchange.
namespace lockstep::cuda {

void run(const Context& context, const op::Pack& op);
void run(const Context& context, const op::Unpack& op);

}  // namespace lockstep::cuda
