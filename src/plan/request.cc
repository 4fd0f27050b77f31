#include "plan/request.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep {
namespace {

void check_token(Token token, std::string_view where, const RequestLimits& limits) {
  if (token < 0 || token >= limits.vocab_size) {
    fail_input("token id {} in {} is out of range: this model's ids run from 0 to {}", token, where,
               limits.vocab_size - 1);
  }
}

void check_length(const Request& request, const RequestLimits& limits) {
  const auto prompt = static_cast<int64_t>(request.prompt.size());
  const int64_t most = limits.max_length();
  if (prompt + request.max_tokens <= most) return;
  const bool cache_binds = most < limits.context_length;
  const char* limit = cache_binds ? "the KV cache holds" : "the maximum context length is";
  const char* flag = cache_binds ? "--max-total-tokens" : "--context-length";
  if (prompt >= most) {
    fail_input(
        "the prompt is too long: it has {} tokens and {} {} tokens, output included; shorten it, "
        "or start the server with a larger {}",
        prompt, limit, most, flag);
  }
  fail_input(
      "the request is too long: it has {} prompt tokens and asks for {} more, and {} {} tokens; "
      "ask for at most {}, or start the server with a larger {}",
      prompt, request.max_tokens, limit, most, most - prompt, flag);
}

}  // namespace

int32_t RequestLimits::max_length() const {
  return static_cast<int32_t>(std::min<int64_t>(context_length, cache_tokens));
}

void check_request(const Request& request, const RequestLimits& limits) {
  if (request.prompt.empty()) fail_input("the prompt is empty: give it at least one token");
  if (request.max_tokens < 0) {
    fail_input("the number of tokens to generate is {}: it must be 0 or more", request.max_tokens);
  }
  check_length(request, limits);
  for (const Token token : request.prompt) check_token(token, "the prompt", limits);
  for (const Token token : request.sampling.stop_tokens) {
    check_token(token, "the stop tokens", limits);
  }
  for (const TokenValue& bias : request.sampling.logit_bias) {
    check_token(bias.token, "logit_bias", limits);
  }
}

}  // namespace lockstep
