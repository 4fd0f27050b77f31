#include "api/agents/packed_reasoning.h"

#include <charconv>

#include "base/crypto.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr std::string_view kPackedPrefix = "lockstep1.";  // The text's bytes follow, in hex.

}  // namespace

std::string pack_reasoning(std::string_view text) {
  return std::string(kPackedPrefix) + to_hex(text);
}

std::string unpack_reasoning(const Field& packed) {
  std::string_view digits = packed.text().value_or("");
  if (!digits.starts_with(kPackedPrefix)) return "";
  digits.remove_prefix(kPackedPrefix.size());
  std::string text;
  for (uint8_t byte = 0; digits.size() >= 2; digits.remove_prefix(2)) {
    const char* const pair = digits.data();
    if (std::from_chars(pair, pair + 2, byte, 16).ptr != pair + 2) break;
    text += static_cast<char>(byte);
  }
  if (!digits.empty() || !is_utf8(text)) packed.reject("it is damaged; send it back unchanged");
  return text;
}

}  // namespace lockstep
