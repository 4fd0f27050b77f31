#pragma once

#include <optional>
#include <string>

#include "config/settings.h"
#include "model/model.h"

// What the flags for expert balancing come to. Bad values get input errors.
namespace lockstep {

// The layout's widths and sets are known.
Balancing resolve_balancing(const Settings& settings, const ModelFacts& model,
                            const Layout& layout);
// Empty without a table.
ExpertPlacement resolve_placement(const BalancingSettings& flags, const ModelFacts& model,
                                  const Layout& layout);
// For the log and for `plan`; nothing if no flag asks for any of it.
std::optional<std::string> describe_balancing(const BalancingSettings& flags, const Layout& layout);

}  // namespace lockstep
