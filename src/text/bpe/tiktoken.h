#pragma once

#include <functional>
#include <string_view>

#include "base/json_fwd.h"
#include "text/bpe/definition.h"

// Kimi's tokenizer. Its tiktoken.model holds only the vocabulary; the rest is in Python code that
// comes with the checkpoint, and is restated here.
namespace lockstep::bpe {

// Each line of `model` is a token's bytes in base64 and its rank, which is also its id. `config` is
// the tokenizer_config.json. Throws an input error that names the line.
Definition read_tiktoken(std::string_view model, const Json& config);

// A pattern for one character of Unicode 16's Han script.
std::string_view han_class();

// Hands `on_part` the parts that Kimi encodes one by one: it cuts a text every 400,000 characters,
// and within those a run of white space, or of anything else, every 25,000.
void cut_long_text(std::string_view text, const std::function<void(std::string_view)>& on_part);

}  // namespace lockstep::bpe
