#pragma once

#include "api/field.h"

namespace lockstep {

// Throws an input error if `object` has a member that would change the result in SGLang, vLLM,
// TensorRT-LLM or OpenAI's API, and that lockstep cannot honour.
void refuse_unsupported(const Field& object);

}  // namespace lockstep
