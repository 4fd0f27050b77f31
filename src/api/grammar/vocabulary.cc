#include "api/grammar/vocabulary.h"

#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <new>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "text/reply/markup.h"
#include "text/utf8.h"

// xgrammar is built to call these in place of writing to standard error. Its warnings concern what
// prepare_schema has refused or let pass already.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  throw XGrammarError(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& /*message*/) {}

}  // namespace xgrammar

namespace lockstep::grammar {

struct TokenTables {
  xgrammar::TokenizerInfo sorted;
  std::vector<uint32_t> blanks;  // A mask of the tokens that are only white space.

  bool is_blank(Token token) const { return (blanks[token / 32] >> token % 32 & 1) != 0; }
};

namespace {

// Masks are made on the scheduler's thread, so one request may take only so much of its time.
constexpr double kMatchSeconds = 1;
constexpr double kMatchSecondsPerToken = 0.01;
// JSON allows any amount of white space, and a weak model can go on indenting for ever. Counting it
// in the grammar would make every mask several times slower.
constexpr int64_t kMaxBlankTokens = 16;
constexpr size_t kMaxCompiledBytes = size_t{64} << 20;
constexpr size_t kMaxReasonBytes = 300;
constexpr char kRefusal = '!';  // Begins the child's answer if that is no JSON, but a reason.

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

class Matcher final : public Constraint {
 public:
  Matcher(const xgrammar::CompiledGrammar& grammar, std::shared_ptr<const TokenTables> tokens)
      : matcher_(grammar), tokens_(std::move(tokens)) {}

  TokenMask allowed_after(std::span<const Token> output) override {
    const double start = thread_seconds();
    TokenMask mask;
    try {
      advance_to(output);
      mask = next_mask();
    } catch (const xgrammar::XGrammarError& error) {
      fail_input("the grammar failed after {} tokens: {}", output.size(), error.what());
    }
    seconds_left_ -= thread_seconds() - start;
    if (seconds_left_ < 0) {
      fail_input("the grammar is too slow to follow after {} tokens: make it less ambiguous",
                 output.size());
    }
    if (mask.find_first_not_of('\0') == TokenMask::npos) {
      fail_input("the grammar allows no token after {} tokens: check it", output.size());
    }
    return mask;
  }

 private:
  void advance_to(std::span<const Token> output) {
    if (std::ranges::mismatch(accepted_, output).in1 != accepted_.end()) {
      matcher_.Reset();
      accepted_.clear();
    }
    for (const Token token : output.subspan(accepted_.size())) {
      if (!matcher_.AcceptToken(token)) {
        fail_input("the grammar allows no token after {} tokens: check it", accepted_.size());
      }
      accepted_.push_back(token);
      seconds_left_ = std::min(kMatchSeconds, seconds_left_ + kMatchSecondsPerToken);
    }
  }

  TokenMask next_mask() {
    std::vector<uint32_t> words(tokens_->blanks.size());
    int64_t size = std::ssize(words);
    DLTensor tensor{.data = words.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &size};
    matcher_.FillNextTokenBitmask(&tensor);
    if (std::ssize(accepted_) >= kMaxBlankTokens &&
        std::all_of(accepted_.end() - kMaxBlankTokens, accepted_.end(),
                    [&](Token token) { return tokens_->is_blank(token); })) {
      std::vector<uint32_t> others = words;
      for (size_t i = 0; i < words.size(); ++i) others[i] &= ~tokens_->blanks[i];
      if (std::ranges::count(others, 0) < size) words = std::move(others);
    }
    return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint32_t)};
  }

  xgrammar::GrammarMatcher matcher_;
  std::shared_ptr<const TokenTables> tokens_;
  std::vector<Token> accepted_;
  double seconds_left_ = kMatchSeconds;
};

class CompiledGrammar final : public Compiled {
 public:
  CompiledGrammar(xgrammar::CompiledGrammar grammar, std::shared_ptr<const TokenTables> tokens)
      : grammar_(std::move(grammar)), tokens_(std::move(tokens)) {}

  int64_t bytes() const override { return static_cast<int64_t>(grammar_.MemorySizeBytes()); }
  std::shared_ptr<Constraint> make_constraint() const override {
    return std::make_shared<Matcher>(grammar_, tokens_);
  }

 private:
  xgrammar::CompiledGrammar grammar_;
  std::shared_ptr<const TokenTables> tokens_;
};

// The child's part: the compiled grammar as JSON, or kRefusal and the reason.
std::string compile_to_text(const Format& format,
                            const std::shared_ptr<const TokenTables>& tokens) {
  try {
    const auto threads =
        static_cast<int>(std::clamp(std::thread::hardware_concurrency() / 4, 1U, 8U));
    xgrammar::GrammarCompiler compiler(tokens->sorted, threads);
    const xgrammar::CompiledGrammar grammar = compiler.CompileStructuralTag(
        fmt::format(R"({{"type":"structural_tag","format":{}}})", format.json));
    Matcher(grammar, tokens).allowed_after({});
    std::string text = grammar.SerializeJSON();
    if (text.size() > kMaxCompiledBytes) throw std::bad_alloc();
    return text;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    return kRefusal + std::string(error.what()).substr(0, kMaxReasonBytes);
  }
}

// The reply decoder drops every other special token, so no grammar may count on its text.
bool is_markup(std::string_view text) {
  using namespace reply;
  return std::ranges::any_of(
      std::array{kThinkBegin, kThinkEnd, kDeepSeekCallsBegin, kDeepSeekCallsEnd, kDeepSeekCallBegin,
                 kDeepSeekCallEnd, kDeepSeekSeparator, kDsmlCallsBegin, kHermesCallBegin,
                 kHermesCallEnd},
      [&](std::string_view marker) { return contains(marker, text); });
}

}  // namespace

Vocabulary::Vocabulary(const Tokenizer& tokenizer, int32_t size, std::vector<Token> end_tokens)
    : tokenizer_(tokenizer), size_(size), end_tokens_(std::move(end_tokens)) {}

void Vocabulary::make_tables() {
  std::vector<std::string> texts(size_);  // xgrammar never allows a token without text.
  std::vector<uint32_t> blanks(mask_words(size_));
  for (Token token = 0; token < size_; ++token) {
    const std::string_view text = tokenizer_.bytes(token);
    if (!tokenizer_.is_special(token) || is_markup(text)) texts[token] = text;
    const bool is_blank = text.find_first_not_of(" \n\r\t") == std::string_view::npos;
    blanks[token / 32] |= uint32_t{is_blank} << token % 32;
  }
  tables_ = std::make_shared<const TokenTables>(
      TokenTables{xgrammar::TokenizerInfo(texts, xgrammar::VocabType::RAW, size_, end_tokens_),
                  std::move(blanks)});
}

std::shared_ptr<const Compiled> Vocabulary::compile(const Format& format, const Confinement& limits,
                                                    const std::atomic<bool>& stop) {
  std::call_once(tables_made_, [this] { make_tables(); });
  const std::optional<std::string> text =
      run_confined([&] { return compile_to_text(format, tables_); }, limits, stop);
  if (!text) {
    fail_input(
        "the grammar could not be compiled within {} s and {}: simplify it, above all its "
        "repetitions",
        limits.cpu_seconds, format_bytes(limits.memory_bytes));
  }
  if (text->starts_with(kRefusal)) {
    fail_input("the grammar is not valid: {}", trim(repair_utf8(text->substr(1))));
  }
  return std::make_shared<const CompiledGrammar>(
      std::get<xgrammar::CompiledGrammar>(
          xgrammar::CompiledGrammar::DeserializeJSON(*text, tables_->sorted)),
      tables_);
}

}  // namespace lockstep::grammar
