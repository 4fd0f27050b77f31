#pragma once

#include <string>
#include <string_view>

// tokenizer.json spells each byte as one printable character: a space is 'Ġ'.
namespace lockstep::bpe {

std::string spell_bytes(std::string_view bytes);

// A spelling with a character outside the alphabet, as added tokens have, stands for itself.
std::string bytes_of_spelling(std::string_view spelling);

}  // namespace lockstep::bpe
