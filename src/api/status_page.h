#pragma once

#include "api/http.h"

namespace lockstep {

// The page at "/". It holds nothing of the cell, which its script asks for, so it needs no key.
HttpResponse status_page();

}  // namespace lockstep
