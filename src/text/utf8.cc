#include "text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdint>
#include <utility>

namespace lockstep {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

struct Sequence {
  enum class State : uint8_t { kWhole, kBroken, kCutShort };
  State state;
  size_t size;
};

// The character at the start of `bytes`, or as much of one as is well formed (Unicode table 3-7).
Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {Sequence::State::kWhole, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Sequence::State::kBroken, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Sequence::State::kCutShort, i};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return {Sequence::State::kBroken, i};
    low = 0x80;
    high = 0xBF;
  }
  return {Sequence::State::kWhole, size};
}

}  // namespace

bool is_utf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const Sequence sequence = first_sequence(bytes);
    if (sequence.state != Sequence::State::kWhole) return false;
    bytes.remove_prefix(sequence.size);
  }
  return true;
}

std::string repair_utf8(std::string_view bytes) {
  Utf8Stream stream;
  std::string text = stream.push(bytes);
  text += stream.finish();
  return text;
}

std::string Utf8Stream::push(std::string_view bytes) {
  held_ += bytes;
  std::string text;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const Sequence sequence = first_sequence(rest);
    if (sequence.state == Sequence::State::kCutShort) break;
    const bool whole = sequence.state == Sequence::State::kWhole;
    text += whole ? rest.substr(0, sequence.size) : kReplacement;
    rest.remove_prefix(sequence.size);
  }
  held_.erase(0, held_.size() - rest.size());
  return text;
}

std::string Utf8Stream::finish() {
  return std::string(std::exchange(held_, {}).empty() ? "" : kReplacement);
}

char32_t next_character(std::string_view text, size_t& offset) {
  const auto lead = static_cast<uint8_t>(text[offset++]);
  if (lead < 0x80) return lead;
  char32_t character = lead & (lead < 0xE0 ? 0x1F : lead < 0xF0 ? 0x0F : 0x07);
  while (offset < text.size() && is_continuation_byte(text[offset])) {
    character = (character << 6) | (text[offset++] & 0x3F);
  }
  return character;
}

char32_t previous_character(std::string_view text, size_t& offset) {
  --offset;
  while (offset > 0 && is_continuation_byte(text[offset])) --offset;
  size_t start = offset;
  return next_character(text, start);
}

size_t count_characters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation_byte);
}

void append_character(std::string& text, char32_t character) {
  utf8proc_uint8_t bytes[4];
  text.append(bytes, bytes + utf8proc_encode_char(static_cast<int32_t>(character), bytes));
}

bool is_white_space(char32_t character) {
  if (character <= 0x85) {
    return character == ' ' || character == 0x85 || (character >= '\t' && character <= '\r');
  }
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(character));
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

std::string_view trim_start(std::string_view text) {
  return trim_start_if(text, is_white_space);
}

std::string_view trim_end(std::string_view text) {
  return trim_end_if(text, is_white_space);
}

std::string_view trim(std::string_view text) {
  return trim_start(trim_end(text));
}

}  // namespace lockstep
