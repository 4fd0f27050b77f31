#pragma once

#include <string>
#include <vector>

#include "config/settings.h"
#include "model/model.h"
#include "plan/layout.h"

namespace lockstep {

// Chooses the form of the expert exchange and what goes through peer memory, from the flags and the
// rest of the layout. The graphs go if only the host can count the exchange's rows.
void resolve_communication(const LayoutSettings& flags, const ModelFacts& model, Layout& layout);

// For the user: what takes which path, and why.
std::vector<std::string> describe_paths(const LayoutSettings& flags, const ModelFacts& model,
                                        const Layout& layout);

}  // namespace lockstep
