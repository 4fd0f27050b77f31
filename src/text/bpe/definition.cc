#include "text/bpe/definition.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/json.h"
#include "text/json_member.h"

namespace lockstep::bpe {
namespace {

constexpr int64_t kMaxTokens = 1 << 22;

[[noreturn]] void refuse(std::string_view role, std::string_view name) {
  fail_input("the {} '{}' is not supported; lockstep reads byte-level BPE tokenizers", role, name);
}

const std::string& text_of(const Json& value) {
  return value.get_ref<const std::string&>();
}

bool flag(const Json& object, std::string_view key, bool fallback = false) {
  const Json& value = member(object, key);
  return value.is_null() ? fallback : value.get<bool>();
}

Token token_id(const Json& id) {
  if (!id.is_number_integer() || id.get<int64_t>() < 0 || id.get<int64_t>() >= kMaxTokens) {
    fail_input("the token id {} is not an integer from 0 to {}", dump_json(id), kMaxTokens - 1);
  }
  return id.get<Token>();
}

// A component's steps in order, with any Sequence flattened. `list` is a Sequence's key for them.
std::vector<const Json*> steps_of(const Json& component, const char* list) {
  if (component.is_null()) return {};
  if (component.at("type") != "Sequence") return {&component};
  std::vector<const Json*> steps;
  for (const Json& child : component.at(list)) {
    for (const Json* step : steps_of(child, list)) steps.push_back(step);
  }
  return steps;
}

bool read_normalizer(const Json& normalizer) {
  const std::vector<const Json*> steps = steps_of(normalizer, "normalizers");
  for (const Json* step : steps) {
    if (step->at("type") != "NFC") refuse("normalizer", text_of(step->at("type")));
  }
  return !steps.empty();
}

std::string pattern_for_literal(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    if (std::ispunct(static_cast<unsigned char>(c)) != 0) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

Split read_split(const Json& step) {
  const Json& pattern = step.at("pattern");
  Split split = {.pattern = pattern.contains("Regex")
                                ? text_of(pattern.at("Regex"))
                                : pattern_for_literal(text_of(pattern.at("String")))};
  const std::string& behavior = text_of(step.at("behavior"));
  if (behavior == "Removed") {
    split.keep_matches = flag(step, "invert");
    split.keep_gaps = !split.keep_matches;
  } else if (behavior != "Isolated") {
    refuse("Split behavior", behavior);
  }
  return split;
}

PreTokenizerDefinition read_pre_tokenizer(const Json& pre_tokenizer) {
  PreTokenizerDefinition result;
  bool byte_level = false;
  for (const Json* step : steps_of(pre_tokenizer, "pretokenizers")) {
    const std::string& type = text_of(step->at("type"));
    if (byte_level) refuse("pre-tokenizer", type + " after ByteLevel");
    if (type == "Split") {
      result.splits.push_back(read_split(*step));
    } else if (type == "Digits") {
      result.splits.push_back({flag(*step, "individual_digits") ? "\\p{N}" : "\\p{N}+"});
    } else if (type == "ByteLevel") {
      byte_level = true;
      result.add_prefix_space = flag(*step, "add_prefix_space");
      result.use_gpt2_split = flag(*step, "use_regex", true);
    } else {
      refuse("pre-tokenizer", type);
    }
  }
  if (!byte_level) fail_input("it has no ByteLevel pre-tokenizer; lockstep reads byte-level BPE");
  return result;
}

void check_decoder(const Json& decoder) {
  const std::vector<const Json*> steps = steps_of(decoder, "decoders");
  for (const Json* step : steps) {
    if (step->at("type") != "ByteLevel") refuse("decoder", text_of(step->at("type")));
  }
  if (steps.size() != 1) fail_input("it needs one ByteLevel decoder, and has {}", steps.size());
}

void read_post_processor(const Json& post_processor, Definition& definition) {
  for (const Json* step : steps_of(post_processor, "processors")) {
    const std::string& type = text_of(step->at("type"));
    if (type == "ByteLevel") continue;  // It changes offsets only.
    if (type != "TemplateProcessing") refuse("post-processor", type);
    std::vector<Token> prefix;
    int texts = 0;
    for (const Json& piece : step->at("single")) {
      if (piece.contains("Sequence")) {
        ++texts;
        continue;
      }
      const std::string& name = text_of(piece.at("SpecialToken").at("id"));
      for (const Json& id : step->at("special_tokens").at(name).at("ids")) {
        (texts == 0 ? prefix : definition.suffix).push_back(token_id(id));
      }
    }
    if (texts != 1) refuse("post-processor template", dump_json(step->at("single")));
    definition.prefix.insert(definition.prefix.begin(), prefix.begin(), prefix.end());
  }
}

Token find_token(const Vocabulary& vocabulary, const std::string& spelling) {
  const auto entry = vocabulary.find(spelling);
  if (entry == vocabulary.end()) fail_input("the token '{}' is not in the vocabulary", spelling);
  return entry->second;
}

// Older files write a merge as "a b", newer ones as ["a", "b"].
Merge read_merge(const Json& merge, const Vocabulary& vocabulary) {
  std::string left;
  std::string right;
  if (merge.is_string()) {
    const std::string& both = text_of(merge);
    const size_t space = both.find(' ');
    if (space == std::string::npos) fail_input("the merge '{}' is not a pair", both);
    left = both.substr(0, space);
    right = both.substr(space + 1);
  } else {
    left = text_of(merge.at(0));
    right = text_of(merge.at(1));
  }
  return {find_token(vocabulary, left), find_token(vocabulary, right),
          find_token(vocabulary, left + right)};
}

void check_model(const Json& model) {
  const Json& type = member(model, "type");
  if (!type.is_null() && type != "BPE") refuse("model", text_of(type));
  for (const char* option :
       {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json& value = member(model, option);
    const bool off = value.is_null() || value == false || value == 0 ||
                     (value.is_string() && text_of(value).empty());
    if (!off) refuse("BPE option", option);
  }
}

ModelDefinition read_model(const Json& model) {
  ModelDefinition result = {.fuse_unknown = flag(model, "fuse_unk"),
                            .ignore_merges = flag(model, "ignore_merges")};
  const auto& vocabulary = model.at("vocab").get_ref<const Json::object_t&>();
  result.vocabulary.reserve(vocabulary.size());
  for (const auto& [spelling, id] : vocabulary) result.vocabulary.emplace(spelling, token_id(id));
  for (const Json& merge : model.at("merges")) {
    result.merges.push_back(read_merge(merge, result.vocabulary));
  }
  if (const Json& unknown = member(model, "unk_token"); !unknown.is_null()) {
    result.unknown = find_token(result.vocabulary, text_of(unknown));
  }
  return result;
}

// As in transformers, tokenizer_config.json may add tokens, and has the last word on their flags.
std::vector<AddedToken> read_added_tokens(const Json& tokenizer, const Json& config,
                                          const Vocabulary& vocabulary) {
  std::unordered_map<std::string, AddedToken> tokens;
  const auto add = [&](const Json& entry, const Json& id) {
    const std::string& content = text_of(entry.at("content"));
    const auto known = vocabulary.find(content);
    const bool special = flag(entry, "special");
    tokens[content] = {.content = content,
                       .id = known == vocabulary.end() ? token_id(id) : known->second,
                       .special = special,
                       .normalized = flag(entry, "normalized", !special),
                       .single_word = flag(entry, "single_word"),
                       .lstrip = flag(entry, "lstrip"),
                       .rstrip = flag(entry, "rstrip")};
  };
  for (const Json& entry : member(tokenizer, "added_tokens")) add(entry, entry.at("id"));
  for (const auto& entry : member(config, "added_tokens_decoder").items()) {
    add(entry.value(), parse_json(entry.key(), "an id in added_tokens_decoder"));
  }
  for (const char* name : {"bos_token", "eos_token", "pad_token", "unk_token"}) {
    const auto known = vocabulary.find(named_token(config, name));
    if (known == vocabulary.end()) continue;
    tokens.try_emplace(known->first, AddedToken{known->first, known->second, true});
  }
  tokens.erase("");

  std::vector<AddedToken> result;
  result.reserve(tokens.size());
  for (auto& [content, token] : tokens) result.push_back(std::move(token));
  return result;
}

// transformers 4 built the post-processor of these classes from add_bos_token. transformers 5 does
// not, which loses DeepSeek's BOS, so SGLang puts it back. Other classes never read the flag.
bool class_reads_add_bos_token(const Json& name) {
  constexpr std::array kFamilies = {"LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer",
                                    "CohereTokenizer"};
  return std::ranges::any_of(kFamilies,
                             [&](const char* family) { return text_of(name).starts_with(family); });
}

void apply_add_bos_token(const Json& config, Definition& definition) {
  const Json& name = member(config, "tokenizer_class");
  if (name.is_null() ? !flag(config, "add_bos_token") : !class_reads_add_bos_token(name)) return;
  const std::string bos = named_token(config, "bos_token");
  const auto token = std::ranges::find(definition.added_tokens, bos, &AddedToken::content);
  if (token != definition.added_tokens.end()) {
    definition.prefix.assign(flag(config, "add_bos_token", true) ? 1 : 0, token->id);
    definition.prefix_is_optional = true;
    definition.suffix.clear();
  } else if (!bos.empty() && flag(config, "add_bos_token")) {
    fail_input("add_bos_token is true, but the bos_token '{}' is not in the vocabulary", bos);
  }
}

}  // namespace

// Truncation and padding are not read: in transformers too they are the caller's choice.
Definition read_definition(const Json& tokenizer, const Json& config) {
  try {
    check_model(tokenizer.at("model"));
    if (flag(config, "split_special_tokens")) refuse("option", "split_special_tokens");
    Definition definition;
    definition.nfc = read_normalizer(member(tokenizer, "normalizer"));
    definition.pre_tokenizer = read_pre_tokenizer(member(tokenizer, "pre_tokenizer"));
    check_decoder(member(tokenizer, "decoder"));
    read_post_processor(member(tokenizer, "post_processor"), definition);
    definition.model = read_model(tokenizer.at("model"));
    definition.added_tokens = read_added_tokens(tokenizer, config, definition.model.vocabulary);
    apply_add_bos_token(config, definition);
    return definition;
  } catch (const Json::exception& error) {
    fail_input("it is not a tokenizer as the `tokenizers` library writes one: {}", error.what());
  }
}

std::vector<AddedToken> read_config_tokens(const Json& config, const Vocabulary& vocabulary) {
  try {
    return read_added_tokens(Json::object(), config, vocabulary);
  } catch (const Json::exception& error) {
    fail_input("added_tokens_decoder in tokenizer_config.json is malformed: {}", error.what());
  }
}

std::string named_token(const Json& config, const std::string& name) {
  const Json& token = member(config, name);
  const Json& content = token.is_object() ? member(token, "content") : token;
  return content.is_string() ? text_of(content) : "";
}

}  // namespace lockstep::bpe
