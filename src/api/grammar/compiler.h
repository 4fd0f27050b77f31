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

#include "api/grammar/vocabulary.h"

namespace lockstep::grammar {

// Compiles grammars for one vocabulary, and keeps those that were used last. Any thread may call
// it.
class Compiler {
 public:
  // `tokenizer` outlives it. An output that is complete may end with any of `end_tokens`.
  Compiler(const Tokenizer& tokenizer, int32_t vocab_size, std::vector<Token> end_tokens,
           Confinement limits);

  // Both throw an input error if the grammar is malformed or passes a limit. find() never waits,
  // and gives null instead; compile() may take seconds.
  std::shared_ptr<const Compiled> find(const Format& format);
  std::shared_ptr<const Compiled> compile(const Format& format);

  // Makes compile() fail, now and from now on, rather than wait.
  void stop() { stopped_ = true; }

 private:
  struct Entry {
    std::string source;
    std::shared_future<std::shared_ptr<const Compiled>> result;
    int64_t bytes = 0;  // 0 while it is being compiled.
  };
  using Entries = std::list<Entry>;

  const Entry* touch(std::string_view source);
  void settle(Entries::iterator entry, int64_t bytes);
  void erase(Entries::iterator entry);

  Vocabulary vocabulary_;
  Confinement limits_;
  std::atomic<bool> stopped_ = false;

  std::mutex mutex_;  // Guards the rest.
  Entries entries_;   // The last used comes first.
  std::unordered_map<std::string_view, Entries::iterator> by_source_;
  int64_t bytes_ = 0;
};

}  // namespace lockstep::grammar
