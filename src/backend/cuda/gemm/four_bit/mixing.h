#pragma once

#include "backend/cuda/gemm/grouped.h"
#include "backend/cuda/rowwise.h"

// For very few tokens, one kernel does the second product of four-bit experts, and mixes.
namespace lockstep::cuda::four_bit {

// For tiles of kStreamingTileRows. A dense product must have the routed one's format, k and groups,
// or else be in bfloat16 or regular FP8 and have had its input before the routed one's was begun.
bool can_mix(const Context& context, const GroupedGemm& down);
// Writes mixture.out, and not the products' own outputs.
void multiply_and_mix(const Context& context, const GroupedGemm& down,
                      const ExpertOutputs& mixture);

}  // namespace lockstep::cuda::four_bit
