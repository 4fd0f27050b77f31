#pragma once

#include <gtest/gtest.h>

#include <ostream>
#include <set>

#include "base/json.h"
#include "base/random.h"
#include "text/bpe/alphabet.h"
#include "text/reply_decoder.h"
#include "text/utf8.h"

// Runs a ReplyDecoder over text that is cut into tokens anywhere.
namespace lockstep {

inline void PrintTo(const Reply& reply, std::ostream* out) {
  *out << "content [" << reply.content << "] reasoning [" << reply.reasoning << "]";
  for (const ToolCall& call : reply.tool_calls)
    *out << " " << call.id << " " << call.name << call.arguments;
}

}  // namespace lockstep

namespace lockstep::test {

using Pieces = std::vector<std::string>;

struct Outcome {
  Reply reply;
  bool made_tool_calls = false;
  std::optional<std::string> matched_stop;
  size_t tokens_kept = 0;
  int32_t reasoning_tokens = 0;
  std::vector<std::string> content_so_far;  // After each token.
};

// A tokenizer that has each piece as a token, so that a test can cut a reply anywhere.
class Script {
 public:
  explicit Script(const std::set<std::string>& pieces) : tokenizer_(definition(pieces), Json()) {}

  Outcome run(const Pieces& pieces, const ReplyOptions& options) const {
    ReplyDecoder decoder(tokenizer_, options);
    Outcome outcome;
    std::vector<ReplyDelta> deltas;
    const auto deliver = [&] {
      for (const ReplyDelta& delta : deltas) {
        EXPECT_TRUE(!delta.text.empty() && is_utf8(delta.text)) << delta.text;
        outcome.reply.append(delta);
      }
      deltas.clear();
    };
    for (bool more = true; more && outcome.tokens_kept < pieces.size();) {
      more =
          decoder.push(*tokenizer_.find(bpe::spell_bytes(pieces[outcome.tokens_kept++])), deltas);
      deliver();
      outcome.content_so_far.push_back(outcome.reply.content);
    }
    decoder.finish(deltas);
    deliver();
    outcome.made_tool_calls = decoder.made_tool_calls();
    outcome.matched_stop = decoder.matched_stop();
    outcome.reasoning_tokens = decoder.reasoning_tokens();
    return outcome;
  }

 private:
  static Json definition(const std::set<std::string>& pieces) {
    Json::object_t vocabulary;
    for (const std::string& piece : pieces) {
      vocabulary.emplace_back(bpe::spell_bytes(piece), vocabulary.size());
    }
    return {{"pre_tokenizer", {{"type", "ByteLevel"}, {"use_regex", false}}},
            {"decoder", {{"type", "ByteLevel"}}},
            {"model", {{"vocab", vocabulary}, {"merges", Json::array()}}}};
  }

  Tokenizer tokenizer_;
};

inline Outcome run(const Pieces& pieces, const ReplyOptions& options) {
  return Script({pieces.begin(), pieces.end()}).run(pieces, options);
}

// Every splitting of a short text. For a longer one: every single cut, every fixed size of piece,
// and seeded mixtures.
inline std::vector<Pieces> splittings(const std::string& text) {
  std::vector<Pieces> all;
  const auto add = [&](auto cuts_before) {
    Pieces pieces(1);
    for (size_t i = 0; i < text.size(); ++i) {
      if (i > 0 && cuts_before(i)) pieces.emplace_back();
      pieces.back() += text[i];
    }
    all.push_back(std::move(pieces));
  };
  if (text.size() <= 13) {
    for (size_t mask = 0; mask < size_t{1} << text.size(); mask += 2) {
      add([&](size_t i) { return (mask >> i & 1) != 0; });
    }
    return all;
  }
  for (size_t n = 1; n <= text.size(); ++n) {
    add([&](size_t i) { return i == n; });
    add([&](size_t i) { return i % n == 0; });
    add([&](size_t i) { return random_bits(n, i) % (2 + n % 11) == 0; });
  }
  return all;
}

// The outcome of `text` as one token, having checked that no splitting changes it.
inline Outcome under_every_split(const std::string& text, const ReplyOptions& options) {
  const std::vector<Pieces> all = splittings(text);
  std::set<std::string> vocabulary = {text};
  for (const Pieces& pieces : all) vocabulary.insert(pieces.begin(), pieces.end());
  const Script script(vocabulary);
  Outcome whole = script.run({text}, options);
  for (const Pieces& pieces : all) {
    const Outcome streamed = script.run(pieces, options);
    if (streamed.reply != whole.reply || streamed.made_tool_calls != whole.made_tool_calls ||
        streamed.matched_stop != whole.matched_stop) {
      ADD_FAILURE() << testing::PrintToString(pieces) << " gives "
                    << testing::PrintToString(streamed.reply);
      break;
    }
  }
  return whole;
}

}  // namespace lockstep::test
