// The input picks the reasoning and tool-call formats, and then is a stop string, a zero byte and a
// model's output. The reply must be the same whether that comes as whole tokens or byte by byte.
#include <array>

#include "base/file.h"
#include "base/json.h"
#include "fuzz/fuzz.h"
#include "text/reply_decoder.h"
#include "text/utf8.h"

namespace lockstep::test {
namespace {

struct Tokens {
  Tokenizer tokenizer{read_json_file("tests/text/data/tokenizers/deepseek_v3/tokenizer.json"),
                      Json::object()};
  std::array<Token, 256> of_byte{};

  Tokens() {
    for (Token token = 0; token < tokenizer.size(); ++token) {
      const std::string_view bytes = tokenizer.bytes(token);
      if (bytes.size() == 1) of_byte[static_cast<uint8_t>(bytes[0])] = token;
    }
  }
};

Reply decode(const Tokenizer& tokenizer, const ReplyOptions& options,
             const std::vector<Token>& tokens) {
  ReplyDecoder decoder(tokenizer, options);
  std::vector<ReplyDelta> deltas;
  for (const Token token : tokens) {
    if (!decoder.push(token, deltas)) break;
  }
  decoder.finish(deltas);
  Reply reply;
  for (const ReplyDelta& delta : deltas) {
    LOCKSTEP_CHECK(!delta.text.empty() && is_utf8(delta.text));
    reply.append(delta);
  }
  for (const ToolCall& call : reply.tool_calls) {
    LOCKSTEP_CHECK(!decoder.made_tool_calls() || Json::accept(call.arguments));
  }
  return reply;
}

}  // namespace

void fuzz_reply(std::string_view input) {
  LOCKSTEP_CHECK(file_exists("tests/text/data"));
  static const Tokens tokens;
  ReplyOptions options{.skip_special_tokens = false};
  options.format.reasoning = static_cast<ReasoningStart>(take_choice(input, 3));
  options.format.tool_calls = static_cast<ToolCallParser>(take_choice(input, 9));
  options.stop = {repair_utf8(take_part(input))};

  std::vector<Token> bytes;
  for (const char byte : input) bytes.push_back(tokens.of_byte[static_cast<uint8_t>(byte)]);
  const Reply reply = decode(tokens.tokenizer, options, bytes);
  if (!is_utf8(input)) return;
  const std::vector<Token> whole = tokens.tokenizer.encode(input, false);
  if (tokens.tokenizer.decode(whole, false) != input) return;  // Some tokens strip white space.
  LOCKSTEP_CHECK(reply == decode(tokens.tokenizer, options, whole));
}

}  // namespace lockstep::test
