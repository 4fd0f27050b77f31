#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/ids.h"
#include "base/json_fwd.h"

namespace lockstep::bpe {

using Vocabulary = std::unordered_map<std::string, Token>;  // By spelling.

struct Merge {
  Token left = 0;
  Token right = 0;
  Token merged = 0;
};

struct AddedToken {
  std::string content;
  Token id = 0;
  bool special = false;
  bool normalized = false;  // Looked for after normalisation, not before.
  bool single_word = false;
  bool lstrip = false;  // Swallows the white space before it.
  bool rstrip = false;
};

struct Split {
  std::string pattern;
  bool keep_matches = true;
  bool keep_gaps = true;
};

struct PreTokenizerDefinition {
  std::vector<Split> splits;      // Each cuts the pieces that the one before it made.
  bool add_prefix_space = false;  // To every piece that the splits made.
  bool use_gpt2_split = false;    // After that.
};

struct ModelDefinition {
  Vocabulary vocabulary;
  std::vector<Merge> merges;     // The first has the highest priority.
  std::optional<Token> unknown;  // For a byte that has no token; without it the byte is dropped.
  bool fuse_unknown = false;
  bool ignore_merges = false;  // A word that is in the vocabulary is one token.
};

// A tokenizer.json or a tiktoken.model, checked and reduced to plain data.
struct Definition {
  bool cuts_long_text = false;  // See bpe/tiktoken.h.
  std::vector<AddedToken> added_tokens;
  bool nfc = false;
  PreTokenizerDefinition pre_tokenizer;
  ModelDefinition model;
  std::vector<Token> prefix;  // The special tokens around a plain prompt.
  std::vector<Token> suffix;
  bool prefix_is_optional = false;  // `prefix` is BOS, and a text that starts with BOS gets none.
};

// Throws an input error that names whatever is malformed or is not byte-level BPE.
Definition read_definition(const Json& tokenizer, const Json& config);

// Those that a tokenizer_config.json lists or names, as read_definition() finds them.
std::vector<AddedToken> read_config_tokens(const Json& config, const Vocabulary& vocabulary);

// The text of `bos_token` or the like in a tokenizer_config.json; empty if it has none.
std::string named_token(const Json& config, const std::string& name);

}  // namespace lockstep::bpe
