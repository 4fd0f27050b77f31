#pragma once

#include <optional>
#include <span>

#include "cluster/cell_shape.h"
#include "cluster/timeline.h"

// Layouts of a small DeepSeek-V3, for the simulator.
namespace lockstep::test {

Layout random_layout(Timeline& time, bool large);
// They last as long as the process.
std::span<const Program> programs_for(Layout layout);
ExpertPlacement placement_for(const Layout& layout);
// With fewer of its lanes, if those nodes hold a whole number.
std::optional<CellShape> smaller_shape(Layout layout, int nodes);

}  // namespace lockstep::test
