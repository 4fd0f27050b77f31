#include "text/bpe/alphabet.h"

#include <array>
#include <cstdint>

#include "text/utf8.h"

namespace lockstep::bpe {
namespace {

constexpr size_t kUnprintableBytes = 68;

struct Alphabet {
  std::array<char32_t, 256> letters = {};
  std::array<int16_t, 256 + kUnprintableBytes> bytes = {};  // -1 for what is not a letter.
};

// Printable Latin-1 stands for itself; the other bytes take the characters from U+0100 on.
constexpr Alphabet kAlphabet = [] {
  Alphabet alphabet;
  alphabet.bytes.fill(-1);
  char32_t spare = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet.letters[byte] = printable ? static_cast<char32_t>(byte) : spare++;
    alphabet.bytes[alphabet.letters[byte]] = byte;
  }
  return alphabet;
}();

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    append_character(spelling, kAlphabet.letters[static_cast<uint8_t>(byte)]);
  }
  return spelling;
}

std::string bytes_of_spelling(std::string_view spelling) {
  std::string bytes;
  for (size_t offset = 0; offset < spelling.size();) {
    const char32_t letter = next_character(spelling, offset);
    if (letter >= kAlphabet.bytes.size() || kAlphabet.bytes[letter] < 0) {
      return std::string(spelling);
    }
    bytes += static_cast<char>(kAlphabet.bytes[letter]);
  }
  return bytes;
}

}  // namespace lockstep::bpe
