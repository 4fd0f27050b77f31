#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "api/completion_request.h"
#include "api/field.h"
#include "api/front.h"

// The fields that the generating routes have in common. Everything here throws input errors.
namespace lockstep {

// Rejects any member that SGLang, vLLM or OpenAI would honour and we cannot.
void refuse_unsupported(const Field& object);

// The client's "rid", or else `prefix` and a fresh id.
std::string read_id(const Field& rid, std::string_view prefix, Front& front);

std::string read_cache_salt(const Field& object);

// One prompt, or a batch: a string, token ids, or a list of either.
struct Prompts {
  std::vector<Field> each;
  bool is_batch = false;
};
Prompts split_prompts(const Field& prompt, const Front& front);
std::vector<Token> read_prompt(const Field& prompt, bool add_special_tokens, const Front& front);

// Everything about a sequence but its prompt.
struct SequenceOptions {
  SequenceRequest spec;
  int32_t choices = 1;
  std::optional<uint64_t> seed;
  std::optional<int32_t> max_tokens;       // As the client gave it: too many is then an error.
  int32_t default_max_tokens = INT32_MAX;  // Otherwise this many, or as many as fit.
  std::optional<int32_t> score_prompt_from;
};

// `fields` holds the sampling fields. A null `max_tokens` asks for as many as fit.
SequenceOptions read_sequence_options(const Field& fields, const Field& max_tokens,
                                      int32_t default_max_tokens, const Front& front);

// Makes the output keep to `source`, unless that is null.
void set_grammar(SequenceOptions& options, std::shared_ptr<const grammar::Source> source,
                 const Field& fields, const Front& front);

// Collects a request's sequences, and keeps them within what the front could ever admit.
class SequenceList {
 public:
  SequenceList(const Field& body, Front& front) : body_(body), front_(front) {}

  // Adds the choices of one prompt, which came from `source`.
  void add(const Field& source, std::vector<Token> prompt, const SequenceOptions& options);
  std::vector<SequenceRequest> take() { return std::move(sequences_); }

 private:
  const Field& body_;
  Front& front_;
  std::vector<SequenceRequest> sequences_;
  size_t prompts_ = 0;
  int64_t prompt_tokens_ = 0;
};

}  // namespace lockstep
