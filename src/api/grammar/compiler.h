#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "api/grammar/compiled.h"
#include "api/grammar/effort.h"

namespace lockstep::grammar {

// Compiles grammars for one vocabulary, keeps those that were used last, and owns the threads that
// compute their masks. Any thread may call it.
class Compiler {
 public:
  // `tokenizer` outlives it. An output that is complete may end with any of `end_tokens`.
  Compiler(const Tokenizer& tokenizer, int32_t vocab_size, std::vector<Token> end_tokens,
           GrammarLimits limits = {});
  ~Compiler();  // Constraints that remain get no more masks.

  // Null if that takes more than `effort`. Throws an input error if the grammar is malformed or
  // passes a limit, and a peer error if there is no room for it now.
  std::shared_ptr<CompiledGrammar> compile(const Format& format,
                                           WorkAllowance effort = WorkAllowance::kFull);

  // Makes compile() fail, now and from now on, rather than go on for long.
  void stop() { stopped_ = true; }

 private:
  struct Entry {
    std::string source;
    std::shared_future<std::shared_ptr<CompiledGrammar>> result;  // Or why it was refused.
    bool is_settled = false;
    const std::shared_ptr<CompiledGrammar>* compiled = nullptr;  // In `result`, once that has one.
  };
  using Entries = std::list<Entry>;

  std::shared_ptr<CompiledGrammar> build(const Format& format, WorkAllowance effort);
  std::shared_ptr<CompiledGrammar> build_in_background(const Format& format);
  std::shared_ptr<CompiledGrammar> build_within(const Format& format, double seconds);
  const Entry* touch(std::string_view source);
  void drop_unused();
  void erase(Entries::iterator entry, Entries& dropped);

  const Tokenizer& tokenizer_;
  int32_t vocab_size_;
  std::vector<Token> end_tokens_;
  std::once_flag vocabulary_made_;  // It takes a while, and most servers never need it.
  std::shared_ptr<GrammarRuntime> runtime_;
  std::atomic<bool> stopped_ = false;
  std::mutex costly_mutex_;  // Held by a costly compilation, which bounds their memory and load.

  std::mutex mutex_;  // Guards the rest.
  Entries entries_;   // The last used comes first.
  std::unordered_map<std::string_view, Entries::iterator> by_source_;
};

}  // namespace lockstep::grammar
