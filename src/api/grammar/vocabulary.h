#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "api/grammar/confined.h"
#include "api/grammar/format.h"
#include "plan/request.h"
#include "text/tokenizer.h"

// All use of xgrammar is behind this header.
namespace lockstep::grammar {

struct TokenTables;

// A grammar over tokens. Immutable, so that requests and threads may share one.
class Compiled {
 public:
  virtual ~Compiled() = default;
  virtual int64_t bytes() const = 0;
  virtual std::shared_ptr<Constraint> make_constraint() const = 0;
};

// A model's tokens, as grammars see them. Any thread may use it.
class Vocabulary {
 public:
  // `tokenizer` outlives it. An output that is complete ends with one of `end_tokens`.
  Vocabulary(const Tokenizer& tokenizer, int32_t size, std::vector<Token> end_tokens);

  // Throws an input error if the grammar is malformed or passes a limit, and a system error if
  // `stop` is set meanwhile.
  std::shared_ptr<const Compiled> compile(const Format& format, const Confinement& limits,
                                          const std::atomic<bool>& stop);

 private:
  void make_tables();

  const Tokenizer& tokenizer_;
  int32_t size_;
  std::vector<Token> end_tokens_;
  std::once_flag tables_made_;  // It takes a while, and most servers never need it.
  std::shared_ptr<const TokenTables> tables_;
};

}  // namespace lockstep::grammar
