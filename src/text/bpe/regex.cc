#include "text/bpe/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <string>

#include "base/error.h"
#include "text/bpe/regex_dialect.h"

namespace lockstep::bpe {
namespace {

std::string error_text(int code) {
  PCRE2_UCHAR text[256] = {};
  pcre2_get_error_message(code, text, sizeof(text));
  return reinterpret_cast<const char*>(text);
}

pcre2_match_data* match_data_of_thread() {
  thread_local const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  return data.get();
}

// A repeated group takes stack for each turn, and PCRE2's default is used up by a long word.
pcre2_match_context* match_context_of_thread() {
  constexpr size_t kFirstBytes = size_t{32} << 10;
  constexpr size_t kMostBytes = size_t{4} << 20;
  thread_local const std::unique_ptr<pcre2_jit_stack, void (*)(pcre2_jit_stack*)> stack(
      pcre2_jit_stack_create(kFirstBytes, kMostBytes, nullptr), pcre2_jit_stack_free);
  thread_local const std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
  return context.get();
}

}  // namespace

Regex::Regex(std::string_view pattern) {
  const std::string translated = to_pcre2_dialect(pattern);
  int error = 0;
  PCRE2_SIZE position = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &position, nullptr),
              pcre2_code_free);
  if (!code_) fail_input("the pattern '{}' does not compile: {}", pattern, error_text(error));

  uint32_t matches_empty = 0;
  pcre2_pattern_info(code_.get(), PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty != 0) {
    fail_input("the pattern '{}' can match an empty string, which is not supported", pattern);
  }
  // Where executable memory is forbidden this fails, and matching falls back on the interpreter.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

std::optional<std::string_view> Regex::find(std::string_view text, size_t offset) const {
  pcre2_match_data* data = match_data_of_thread();
  const int result =
      pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), offset,
                  PCRE2_NO_UTF_CHECK, data, match_context_of_thread());
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) fail_input("the text cannot be split into words: {}", error_text(result));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data);
  return text.substr(bounds[0], bounds[1] - bounds[0]);
}

}  // namespace lockstep::bpe
