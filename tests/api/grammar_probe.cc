// Lets tests/e2e/test_schema_conformance.py question the grammar compiler, without a model. It
// reads a JSON object from each line, and prints one for it:
//   {"request": {...}, "texts": ["..."], "samples": 3, "seed": 1}
//   {"error": "..."} or {"writable": [true], "samples": [[49, 50]], "dead_ends": 0}
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "api/grammar/format_rules.h"
#include "api/grammar/parser.h"
#include "api/grammar/reader.h"
#include "api/json_writer.h"
#include "base/random.h"

namespace lockstep::grammar {
namespace {

class Probe {
 public:
  explicit Probe(const Format& format)
      : network_(network_of(format, std::bitset<256>().set(), budget_)), parser_(network_) {}

  bool can_write(std::string_view text) {
    ParseState state = parser_.start(budget_);
    for (const uint8_t byte : text) {
      if (state.valid()) state = parser_.read(state, byte, budget_);
    }
    return state.valid() && parser_.is_complete(state);
  }

  // Random bytes among those allowed. Nothing if the text grows too long, or meets a dead end.
  std::optional<std::string> sample(uint64_t key) {
    std::string text;
    ParseState state = parser_.start(budget_);
    for (uint64_t draw = 0; text.size() < 600;) {
      const auto below = [&](size_t limit) { return random_bits(key, ++draw) % limit; };
      std::string allowed;
      // A uniform choice would seldom end a string or a number.
      if (below(4) == 0) allowed = allowed_among(state, "\",]}");
      if (allowed.empty() && below(3) != 0) allowed = allowed_among(state, "abx019-.\"[]{},tfn\\");
      if (allowed.empty()) allowed = allowed_among(state, all_bytes());
      if (parser_.is_complete(state) && (allowed.empty() || below(3) == 0)) return text;
      if (allowed.empty()) break;
      text += allowed[below(allowed.size())];
      state = parser_.next(state, text.back(), budget_);
    }
    dead_ends += text.size() < 600 ? 1 : 0;
    return std::nullopt;
  }

  int dead_ends = 0;

 private:
  static std::string all_bytes() {
    std::string bytes;
    for (int byte = 0; byte < 256; ++byte) bytes += static_cast<char>(byte);
    return bytes;
  }

  std::string allowed_among(ParseState state, std::string bytes) {
    std::erase_if(bytes, [&](char byte) { return !parser_.next(state, byte, budget_).valid(); });
    return bytes;
  }

  Budget budget_{60, int64_t{64} << 20};
  Network network_;
  Parser parser_;
};

void answer(const Field& question, JsonWriter& json) {
  Probe probe(read_answer_format(question["request"])->format);
  json.list("writable", [&] {
    for (const Field& text : question["texts"].items(SIZE_MAX))
      json.value(probe.can_write(*text.text()));
  });
  json.list("samples", [&] {
    for (int i = 0; i < question["samples"].integer(0).value_or(0); ++i) {
      const std::optional<std::string> text =
          probe.sample(random_bits(*question["seed"].bits(), i));
      if (!text) continue;
      // As numbers, so that bytes that are not UTF-8 are not mended on the way.
      json.list([&] {
        for (const uint8_t byte : *text) json.value(byte);
      });
    }
  });
  json.member("dead_ends", probe.dead_ends);
}

}  // namespace
}  // namespace lockstep::grammar

int main() {
  using namespace lockstep;
  for (std::string line; std::getline(std::cin, line);) {
    const JsonDocument question(line, "the question");
    std::cout << json_object([&](JsonWriter& json) {
      try {
        grammar::answer(question.root(), json);
      } catch (const Error& error) {
        json.member("error", error.what());
      } catch (const grammar::OverBudget& over) {
        json.member("error", fmt::format("too large: {}", over.what()));
      }
    }) << '\n' << std::flush;
  }
}
