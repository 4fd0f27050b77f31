#pragma once

#include <string>
#include <string_view>

namespace lockstep::bpe {

// Rewrites a pattern meant for Oniguruma, which the `tokenizers` library uses, so that PCRE2
// matches the same. Throws an input error that names a construct with no such rewriting.
std::string to_pcre2_dialect(std::string_view pattern);

}  // namespace lockstep::bpe
