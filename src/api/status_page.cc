#include "api/status_page.h"

namespace lockstep {

HttpResponse status_page() {
  constexpr const char* kPage =
#include "status_page.html.inc"
      ;
  return {.content_type = "text/html; charset=utf-8",
          .body = kPage,
          .header =
              "Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; "
              "style-src 'unsafe-inline'; img-src data:; connect-src 'self'; form-action 'none'; "
              "frame-ancestors 'none'"};
}

}  // namespace lockstep
