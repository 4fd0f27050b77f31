#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace lockstep::test {

// The targets. They may throw an input error; any other exception is a finding.
void fuzz_grammar(std::string_view input);
void fuzz_jinja(std::string_view input);
void fuzz_link(std::string_view input);
void fuzz_reply(std::string_view input);
void fuzz_requests(std::string_view input);
void fuzz_safetensors(std::string_view input);
void fuzz_tokenizer(std::string_view input);
void fuzz_wire(std::string_view input);

// Takes the input up to its first zero byte, or all of it.
inline std::string_view take_part(std::string_view& input) {
  const std::string_view part = input.substr(0, input.find('\0'));
  input.remove_prefix(std::min(input.size(), part.size() + 1));
  return part;
}

// XORs `changes` onto a sound message, which may grow.
inline std::string altered(std::string sound, std::string_view changes) {
  sound.resize(std::max(sound.size(), changes.size()));
  for (size_t i = 0; i < changes.size(); ++i) sound[i] = static_cast<char>(sound[i] ^ changes[i]);
  return sound;
}

inline size_t take_choice(std::string_view& input, size_t choices) {
  if (input.empty()) return 0;
  const auto byte = static_cast<uint8_t>(input[0]);
  input.remove_prefix(1);
  return byte % choices;
}

}  // namespace lockstep::test
