#pragma once

#include "backend/cuda/context.h"

// The ops that decide where tokens go, and those at the two ends of an expert exchange.
namespace lockstep::cuda {

// exchange.cu
void run(const Context& context, const op::Pack& op);
void run(const Context& context, const op::Unpack& op);

// packets.cu
void run(const Context& context, const op::WritePackets& op);
void run(const Context& context, const op::ReadPackets& op);

// expert_table.cu
void run(const Context& context, const op::MapExperts& op);
void run(const Context& context, const op::ExportExpert& op);
void run(const Context& context, const op::ImportExpert& op);

}  // namespace lockstep::cuda
