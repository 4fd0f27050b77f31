#include "base/wire.h"

#include <xxhash.h>

#include <bit>

#include "base/error.h"

namespace lockstep {

static_assert(std::endian::native == std::endian::little);

uint64_t hash_bytes(std::string_view bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

std::string hex_digest(std::string_view bytes) {
  return fmt::format("{:016x}", hash_bytes(bytes));
}

void wire::Reader::require(bool well_formed) {
  if (!well_formed) fail(ErrorKind::kPeer, "received a malformed control message");
}

std::string_view wire::Reader::take(size_t bytes) {
  require(bytes <= rest_.size());
  const std::string_view front = rest_.substr(0, bytes);
  rest_.remove_prefix(bytes);
  return front;
}

}  // namespace lockstep
