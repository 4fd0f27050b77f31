#pragma once

#include "config/option.h"
#include "model/model.h"
#include "plan/layout.h"

namespace lockstep {

// The parser gives each argument a status from the flags alone. This corrects it where the model or
// the device has decided otherwise, and returns whether it did.
bool correct_status(Argument& argument, const Settings& settings, const ModelFacts& model,
                    const Layout& layout);

// A line for the log, about an argument that is translated or has no effect.
std::string describe_status(const Argument& argument);

}  // namespace lockstep
