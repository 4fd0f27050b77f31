#pragma once

#include <string>

#include "model/model.h"

namespace lockstep {

// Returns the digest of the checkpoint in `folder`. Throws an input error, with the cause, unless
// its weights can take the place of those of `serving` with no change to any rank's Program.
// `override_args` is as for read_model_source().
std::string inspect_replacement(const std::string& folder, const ModelSource& serving,
                                const std::string& override_args, bool with_draft_layer);

}  // namespace lockstep
