#include "api/grammar/compiler.h"

#include <algorithm>
#include <utility>

#include "api/grammar/format_rules.h"
#include "base/error.h"

namespace lockstep::grammar {
namespace {

// A compilation that runs out of time begins again with more, so that a cheap one never waits for a
// costly one.
constexpr double kBriefCompileSeconds = 0.02;
constexpr double kModestCompileSeconds = 0.5;

int64_t bytes_of_entry(std::string_view source) {
  return 1024 + std::ssize(source);  // So that even refusals are bounded in number.
}

}  // namespace

Compiler::Compiler(const Tokenizer& tokenizer, int32_t vocab_size, std::vector<Token> end_tokens,
                   GrammarLimits limits)
    : tokenizer_(tokenizer),
      vocab_size_(vocab_size),
      end_tokens_(std::move(end_tokens)),
      runtime_(std::make_shared<GrammarRuntime>(limits)) {}

Compiler::~Compiler() {
  runtime_->stop_workers();
}

std::shared_ptr<CompiledGrammar> Compiler::compile(const Format& format, WorkAllowance effort) {
  drop_unused();
  std::unique_lock lock(mutex_);
  while (const Entry* known = touch(format.json)) {
    if (!known->is_settled && effort != WorkAllowance::kFull) return nullptr;
    const auto result = known->result;
    lock.unlock();
    if (result.get()) return result.get();
    lock.lock();  // A brief effort was too little.
  }
  if (effort == WorkAllowance::kNone) return nullptr;
  std::promise<std::shared_ptr<CompiledGrammar>> promise;
  const auto entry = entries_.insert(entries_.begin(), {format.json, promise.get_future()});
  by_source_.emplace(entry->source, entry);
  runtime_->bytes += bytes_of_entry(entry->source);
  lock.unlock();

  Entries dropped;
  try {
    std::shared_ptr<CompiledGrammar> compiled = build(format, effort);
    lock.lock();
    promise.set_value(compiled);
    entry->is_settled = true;
    entry->compiled = &entry->result.get();
    if (!compiled) erase(entry, dropped);
    return compiled;
  } catch (const std::exception& failure) {
    lock.lock();
    promise.set_exception(std::current_exception());
    entry->is_settled = true;
    // A refusal is kept, so that a client that retries costs nothing more.
    const auto* error = dynamic_cast<const Error*>(&failure);
    if (error == nullptr || error->kind() != ErrorKind::kInput) erase(entry, dropped);
    throw;
  }
}

std::shared_ptr<CompiledGrammar> Compiler::build(const Format& format, WorkAllowance effort) {
  std::call_once(vocabulary_made_,
                 [this] { runtime_->vocabulary.emplace(tokenizer_, vocab_size_, end_tokens_); });
  if (runtime_->is_full()) {
    fail(ErrorKind::kPeer, "the grammars of open requests fill {}; retry when some have ended",
         format_bytes(runtime_->bytes));
  }
  try {
    return build_within(format, kBriefCompileSeconds);
  } catch (const OverBudget&) {
    if (effort == WorkAllowance::kBrief) return nullptr;
  }
  return std::async(std::launch::async, [&] { return build_in_background(format); }).get();
}

std::shared_ptr<CompiledGrammar> Compiler::build_in_background(const Format& format) {
  move_this_thread_to_background();
  std::unique_lock one_at_a_time(costly_mutex_, std::defer_lock);
  try {
    return build_within(format, kModestCompileSeconds);
  } catch (const OverBudget&) {
    one_at_a_time.lock();
  }
  const GrammarLimits& limits = runtime_->limits;
  try {
    return build_within(format, limits.compile_seconds);
  } catch (const OverBudget& over) {
    if (stopped_) fail(ErrorKind::kPeer, "the server is shutting down");
    fail_input(
        "{} cannot be compiled within {:g} s and {}: simplify it, above all its repetitions and "
        "alternatives",
        *over.what() != '\0' ? over.what() : "the grammar", limits.compile_seconds,
        format_bytes(limits.compile_bytes));
  }
}

std::shared_ptr<CompiledGrammar> Compiler::build_within(const Format& format, double seconds) {
  const GrammarLimits& limits = runtime_->limits;
  Budget budget(std::min(seconds, limits.compile_seconds), limits.compile_bytes, &stopped_);
  Network network = network_of(format, runtime_->vocabulary->writable_bytes, budget);
  return std::make_shared<CompiledGrammar>(format, std::move(network), runtime_, budget);
}

const Compiler::Entry* Compiler::touch(std::string_view source) {
  const auto found = by_source_.find(source);
  if (found == by_source_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return &entries_.front();
}

// A grammar that a request uses stays here, so that the leader's thread is never the one to free
// it.
void Compiler::drop_unused() {
  const auto is_unused = [](const Entry& entry) {
    return entry.is_settled && (entry.compiled == nullptr || entry.compiled->use_count() == 1);
  };
  while (runtime_->bytes > runtime_->limits.cache_bytes) {
    Entries dropped;  // Freed after the lock is.
    const std::lock_guard lock(mutex_);
    const auto oldest = std::find_if(entries_.rbegin(), entries_.rend(), is_unused);
    if (oldest == entries_.rend()) return;
    erase(std::prev(oldest.base()), dropped);
  }
}

void Compiler::erase(Entries::iterator entry, Entries& dropped) {
  runtime_->bytes -= bytes_of_entry(entry->source);
  by_source_.erase(entry->source);
  dropped.splice(dropped.end(), entries_, entry);
}

}  // namespace lockstep::grammar
