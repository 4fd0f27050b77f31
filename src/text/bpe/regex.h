#pragma once

#include <memory>
#include <optional>
#include <string_view>

struct pcre2_real_code_8;

namespace lockstep::bpe {

// A pattern of tokenizer.json, compiled by PCRE2's JIT. Threads may share one.
class Regex {
 public:
  // Throws an input error if the pattern is wrong, can match nothing, or uses a construct that
  // PCRE2 reads differently from the `tokenizers` library.
  explicit Regex(std::string_view pattern);

  // The first match at or after `offset`, as a view into `text`, which must be valid UTF-8.
  std::optional<std::string_view> find(std::string_view text, size_t offset = 0) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace lockstep::bpe
