#include "text/bpe/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "text/utf8.h"

namespace lockstep::bpe {
namespace {

constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
constexpr uint8_t kLeadOfFirstMark = 0xCC;  // Text below U+0300 is already normal.

int combining_class(int32_t character) {
  return utf8proc_get_property(character)->combining_class;
}

std::vector<int32_t> decompose(std::string_view text) {
  std::vector<int32_t> characters;
  for (size_t offset = 0; offset < text.size();) {
    int32_t parts[4];  // No canonical decomposition is longer.
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(next_character(text, offset)),
                                               parts, std::ssize(parts), kOptions, nullptr);
    LOCKSTEP_CHECK(count >= 0 && count <= std::ssize(parts));
    characters.insert(characters.end(), parts, parts + count);
  }
  return characters;
}

// utf8proc's own ordering is an insertion sort, which is quadratic on a long run of marks.
void order_marks(std::vector<int32_t>& characters) {
  const auto is_starter = [](int32_t character) { return combining_class(character) == 0; };
  for (auto end = characters.begin(); end != characters.end();) {
    const auto begin = std::find_if_not(end, characters.end(), is_starter);
    end = std::find_if(begin, characters.end(), is_starter);
    if (end - begin < 2) continue;
    // A counting sort, so that marks of one class keep their order.
    std::array<size_t, 257> starts{};
    std::for_each(begin, end, [&](int32_t mark) { ++starts[combining_class(mark) + 1]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (const int32_t mark : std::vector(begin, end)) {
      begin[static_cast<ptrdiff_t>(starts[combining_class(mark)]++)] = mark;
    }
  }
}

// utf8proc 2.8 takes U+11A7 for a final consonant and drops it after a Hangul syllable. It
// composes with nothing, so each stretch that it starts can be composed alone.
std::string compose(std::vector<int32_t>& characters) {
  std::string text;
  for (auto begin = characters.begin(); begin != characters.end();) {
    const auto end = std::find(begin + 1, characters.end(), 0x11A7);
    const auto count = utf8proc_normalize_utf32(&*begin, end - begin, kOptions);
    std::for_each_n(begin, count, [&](int32_t character) { append_character(text, character); });
    begin = end;
  }
  return text;
}

}  // namespace

std::string to_nfc(std::string_view text) {
  if (std::all_of(text.begin(), text.end(), [](uint8_t byte) { return byte < kLeadOfFirstMark; })) {
    return std::string(text);
  }
  std::vector<int32_t> characters = decompose(text);
  order_marks(characters);
  return compose(characters);
}

}  // namespace lockstep::bpe
