#include "plan/page_ticket.h"

#include "base/crypto.h"

namespace lockstep {

std::string PageTicket::signature_under(std::string_view key, uint32_t epoch) const {
  return hmac_sha256(key, wire::encode(epoch) + wire::encode(lane) + wire::encode(pages) +
                              wire::encode(last_page_tokens));
}

}  // namespace lockstep
