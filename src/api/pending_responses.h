#pragma once

#include <memory>

#include "api/completion_request.h"
#include "api/front.h"
#include "api/http.h"

// The responses that wait for the engine. Both throw what Generation's constructor throws.
namespace lockstep {

std::unique_ptr<PendingResponse> start_completion(CompletionRequest request, Front& front,
                                                  Wake wake);

// Generates one token. On a busy server that may take long, so a token for any other request also
// counts as healthy.
std::unique_ptr<PendingResponse> start_health_probe(Front& front, Wake wake);

}  // namespace lockstep
