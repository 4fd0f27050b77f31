#include "api/front.h"

#include <unistd.h>

#include <ctime>
#include <map>
#include <utility>

#include "api/generation.h"
#include "api/grammar/compiler.h"
#include "api/grammar/reader.h"
#include "base/error.h"
#include "base/random.h"
#include "text/text_model.h"

namespace lockstep {
namespace {

constexpr const char* kShuttingDown = "the server is shutting down";
constexpr size_t kMaxGrammarsPerRequest = 64;

uint64_t fresh_key() {
  uint64_t key = 0;
  if (getentropy(&key, sizeof(key)) != 0) fail_errno("cannot get random bytes");
  return key;
}

}  // namespace

Front::Front(Engine& engine, ServedModel model, ServerOptions options)
    : engine_(engine),
      model_(std::move(model)),
      options_(std::move(options)),
      metrics_(options_.metric_names, model_.name),
      start_time_(std::time(nullptr)),
      id_key_(fresh_key()) {
  if (!model_.text) return;
  grammars_ = std::make_unique<grammar::Compiler>(*tokenizer(), engine_.limits().vocab_size,
                                                  model_.eos_tokens);
}

Front::~Front() = default;

const Tokenizer* Front::tokenizer() const {
  return model_.text ? &model_.text->tokenizer() : nullptr;
}

const TextModel& Front::text_for(std::string_view use) const {
  if (!model_.text) {
    fail_input(
        "{} needs a tokenizer, and the server runs with --skip-tokenizer-init: work with token "
        "ids, or start it without that flag",
        use);
  }
  return *model_.text;
}

bool Front::constrain(std::span<SequenceRequest> specs, grammar::WorkAllowance effort) {
  std::map<std::string_view, std::shared_ptr<grammar::CompiledGrammar>> distinct;
  for (const SequenceRequest& spec : specs) {
    if (spec.grammar) distinct[spec.grammar->format.json];
  }
  if (distinct.size() > kMaxGrammarsPerRequest) {
    fail_input("the request has {} different grammars, and at most {} are allowed: split it",
               distinct.size(), kMaxGrammarsPerRequest);
  }
  if (effort == grammar::WorkAllowance::kBrief && distinct.size() > 1)
    effort = grammar::WorkAllowance::kNone;
  for (SequenceRequest& spec : specs) {
    if (!spec.grammar) continue;
    const auto& [field, format] = *spec.grammar;
    std::shared_ptr<grammar::CompiledGrammar>& compiled = distinct[format.json];
    try {
      if (!compiled) compiled = grammars_->compile(format, effort);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInput) throw;
      throw FieldError(field, fmt::format("{}: {}", field, error.what()));
    }
    if (!compiled) return false;
    spec.request.constraint = compiled->make_constraint();
  }
  return true;
}

uint64_t Front::draw_seed() {
  return random_bits(model_.random_seed, seeds_drawn_++);
}

std::string Front::draw_id() {
  const uint64_t counter = ids_drawn_.fetch_add(2);
  return fmt::format("{:016x}{:016x}", random_bits(id_key_, counter),
                     random_bits(id_key_, counter + 1));
}

void Front::enter(Generation& generation) {
  if (engine_.state() == CellState::kFailed) {
    const std::vector<Incident> incidents = engine_.status().incidents;
    fail(ErrorKind::kPeer, "{}: {}", options_.cells ? "no cell can serve" : "the cell has failed",
         incidents.empty() ? "see the server's log" : incidents.back().message);
  }
  const std::lock_guard lock(mutex_);
  if (closed_) throw Error(ErrorKind::kPeer, kShuttingDown);
  const int64_t sequences = open_sequences_ + std::ssize(generation.sequences());
  const int64_t prompt_tokens = open_prompt_tokens_ + generation.prompt_tokens();
  if (sequences > options_.open_sequence_limit() ||
      prompt_tokens > options_.max_open_prompt_tokens) {
    throw QueueFull(fmt::format(
        "the queue is full: {} sequences with {} prompt tokens are open, and the limits are {} and "
        "{}; retry when some have ended",
        open_sequences_, open_prompt_tokens_, options_.open_sequence_limit(),
        options_.max_open_prompt_tokens));
  }
  open_.insert(&generation);
  open_sequences_ = sequences;
  open_prompt_tokens_ = prompt_tokens;
}

void Front::leave(Generation& generation) {
  const std::lock_guard lock(mutex_);
  open_.erase(&generation);
  open_sequences_ -= std::ssize(generation.sequences());
  open_prompt_tokens_ -= generation.prompt_tokens();
}

int64_t Front::open_sequences() {
  const std::lock_guard lock(mutex_);
  return open_sequences_;
}

void Front::abort(std::optional<std::string_view> id) {
  const std::lock_guard lock(mutex_);
  for (Generation* generation : open_) generation->abort(id);
}

void Front::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  if (grammars_) grammars_->stop();
  for (Generation* generation : open_) generation->fail(kShuttingDown);
}

}  // namespace lockstep
