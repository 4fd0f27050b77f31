#include "api/grammar/compiler.h"

#include <utility>

#include "base/error.h"

namespace lockstep::grammar {
namespace {

constexpr int64_t kCacheBytes = int64_t{512} << 20;
constexpr int64_t kEntryBytes = 1024;  // So that even refusals are bounded in number.

}  // namespace

Compiler::Compiler(const Tokenizer& tokenizer, int32_t vocab_size, std::vector<Token> end_tokens,
                   Confinement limits)
    : vocabulary_(tokenizer, vocab_size, std::move(end_tokens)), limits_(limits) {}

std::shared_ptr<const Compiled> Compiler::find(const Format& format) {
  const std::lock_guard lock(mutex_);
  const Entry* entry = touch(format.json);
  return entry != nullptr && entry->bytes > 0 ? entry->result.get() : nullptr;
}

std::shared_ptr<const Compiled> Compiler::compile(const Format& format) {
  std::unique_lock lock(mutex_);
  if (const Entry* known = touch(format.json)) {
    const auto result = known->result;
    lock.unlock();
    return result.get();
  }
  std::promise<std::shared_ptr<const Compiled>> promise;
  const auto entry = entries_.insert(entries_.begin(), {format.json, promise.get_future()});
  by_source_.emplace(entry->source, entry);
  lock.unlock();

  try {
    std::shared_ptr<const Compiled> compiled = vocabulary_.compile(format, limits_, stopped_);
    promise.set_value(compiled);
    settle(entry, compiled->bytes());
    return compiled;
  } catch (const std::exception& failure) {
    promise.set_exception(std::current_exception());
    // A refusal is kept, so that a client that retries costs nothing more.
    const auto* error = dynamic_cast<const Error*>(&failure);
    if (error != nullptr && error->kind() == ErrorKind::kInput) {
      settle(entry, 0);
    } else {
      lock.lock();
      erase(entry);
    }
    throw;
  }
}

const Compiler::Entry* Compiler::touch(std::string_view source) {
  const auto found = by_source_.find(source);
  if (found == by_source_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return &entries_.front();
}

void Compiler::settle(Entries::iterator entry, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  entry->bytes = kEntryBytes + std::ssize(entry->source) + bytes;
  bytes_ += entry->bytes;
  while (bytes_ > kCacheBytes && entries_.back().bytes > 0) erase(std::prev(entries_.end()));
}

void Compiler::erase(Entries::iterator entry) {
  bytes_ -= entry->bytes;
  by_source_.erase(entry->source);
  entries_.erase(entry);
}

}  // namespace lockstep::grammar
