#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/completion_request.h"
#include "api/field.h"
#include "api/front.h"

// The fields that the generating routes have in common. Everything here throws input errors.
namespace lockstep {

// The client's "rid", or else `prefix` and a fresh id.
std::string read_id(const Field& rid, std::string_view prefix, Front& front);

void check_model_name(const Field& model, const Front& front);

// One prompt, or a batch: a string, token ids, or a list of either.
struct Prompts {
  std::vector<Field> each;
  bool is_batch = false;
};
Prompts split_prompts(const Field& prompt, const Front& front);
std::vector<Token> read_prompt(const Field& prompt, bool add_special_tokens, const Front& front);

// The part of `text` that is worth tokenizing as a prompt: all of it, unless it is far too long.
// Then this throws, naming `source`; or, if the server truncates prompts, gives a start that is
// still too long.
std::string_view within_context(std::string_view text, const Field& source, const Front& front);

// Everything about a sequence but its prompt.
struct SequenceOptions {
  SequenceRequest spec;
  int32_t choices = 1;
  std::optional<uint64_t> seed;
  std::optional<int32_t> max_tokens;       // As the client gave it: too many is then an error.
  int32_t default_max_tokens = INT32_MAX;  // Otherwise this many, or as many as fit.
  std::optional<int32_t> score_prompt_from;
};

// `fields` holds the sampling fields. `limit_name` is the route's own name for the token limit,
// which asks for as many as fit if it is null.
SequenceOptions read_sequence_options(const Field& fields, std::string_view limit_name,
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

// The choices of the chat in `body`, with its prompt rendered and its tools' grammar added.
std::vector<SequenceRequest> read_chat_sequences(const Field& body, SequenceOptions options,
                                                 Front& front);

}  // namespace lockstep
