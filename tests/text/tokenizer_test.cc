#include "text/tokenizer.h"

#include <gtest/gtest.h>

#include <thread>

#include "base/json.h"
#include "base/random.h"
#include "support/errors.h"
#include "support/temporary_folder.h"
#include "text/bpe/regex.h"
#include "text/bpe/tiktoken.h"
#include "text/support.h"
#include "text/text_model.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

using test::fails_with;
using test::repeated;
using test::tokenizer_data;

const Json& tokenizers_output() {
  static const Json kExpected = read_json_file(tokenizer_data("expected.json"));
  return kExpected;
}

// The twin of seeded_string() in make_tokenizer_data.py.
std::string seeded_string(uint64_t seed) {
  static const auto kFragments = tokenizers_output()["fragments"].get<std::vector<std::string>>();
  static const auto kRanges =
      tokenizers_output()["ranges"].get<std::vector<std::vector<uint32_t>>>();
  uint64_t counter = 0;
  const auto below = [&](uint64_t bound) { return random_bits(seed, counter++) % bound; };
  std::string text;
  for (uint64_t parts = below(16); parts > 0; --parts) {
    if (below(5) == 0) {
      const std::vector<uint32_t>& range = kRanges[below(kRanges.size())];
      append_character(text, range[0] + below(range[1] - range[0]));
    } else {
      text += kFragments[below(kFragments.size())];
    }
  }
  return text;
}

uint32_t block_checksum(const Tokenizer& tokenizer, size_t block) {
  const auto size = tokenizers_output()["block_size"].get<size_t>();
  std::string record;
  for (size_t seed = block * size; seed < (block + 1) * size; ++seed) {
    const std::vector<Token> ids = tokenizer.encode(seeded_string(seed), true);
    std::vector<Token> every_other;  // Breaks many characters.
    for (size_t i = 0; i < ids.size(); i += 2) every_other.push_back(ids[i]);
    record.append(reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(Token));
    record += tokenizer.decode(ids, false) + tokenizer.decode(every_other, true);
  }
  return test::crc32(record);
}

void expect_reference_results(const Tokenizer& tokenizer, const std::string& name) {
  const Json& results = tokenizers_output()["tokenizers"][name];
  for (size_t i = 0; i < tokenizers_output()["samples"].size(); ++i) {
    const auto text = tokenizers_output()["samples"][i].get<std::string>();
    EXPECT_EQ(tokenizer.encode(text, true), results["samples"][i].get<std::vector<Token>>())
        << text;
  }
  ASSERT_FALSE(results["checksums"].empty());
  for (size_t block = 0; block < results["checksums"].size(); ++block) {
    ASSERT_EQ(block_checksum(tokenizer, block), results["checksums"][block].get<uint32_t>())
        << "block " << block;
  }
}

class Pipeline : public testing::TestWithParam<std::string> {
 protected:
  TextModel model_{tokenizer_data(GetParam())};
};

TEST_P(Pipeline, EqualsTheReference) {
  expect_reference_results(model_.tokenizer(), GetParam());
}

// Quadratic work on any of these would run into the test's time limit.
TEST_P(Pipeline, EncodesAMegabyteOfOneThing) {
  const Tokenizer& tokenizer = model_.tokenizer();
  for (const std::string unit : {"x", " ", "\n", " \n", "7", "世", "<", "\u0307\u0323"}) {
    const std::string text = repeated(unit, (1 << 20) / unit.size()) + "7";
    // Normalisation may reorder the text, and a pipeline may add a space to each of two pieces.
    const size_t size = tokenizer.decode(tokenizer.encode(text, false), false).size();
    EXPECT_GE(size, text.size()) << unit;
    EXPECT_LE(size, text.size() + 2) << unit;
  }
}

INSTANTIATE_TEST_SUITE_P(Tokenizer, Pipeline,
                         testing::Values("deepseek_v2", "deepseek_v3", "qwen", "llama3", "gpt2",
                                         "rare_options"),
                         [](const auto& test) { return test.param; });

TEST(Tokenizer, SmolLm2EqualsTheReference) {
  FOLDER_OR_SKIP(folder, "LOCKSTEP_SMALL_MODEL");
  expect_reference_results(TextModel(folder).tokenizer(), "smollm2");
}

std::string every_character() {
  std::string everything;
  for (char32_t c = 0; c < 0x40000; ++c) {
    if (c < 0xD800 || c >= 0xE000) append_character(everything, c);
  }
  return everything;
}

uint32_t checksum_of_ids(const Tokenizer& tokenizer, const std::vector<std::string>& texts) {
  std::string record;
  for (const std::string& text : texts) {
    const std::vector<Token> ids = tokenizer.encode(text, true);
    record.append(reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(Token));
  }
  return test::crc32(record);
}

TEST(Tiktoken, EqualsTheReferenceOnAHundredThousandStrings) {
  const TextModel model(tokenizer_data("kimi"));
  const Json expected = read_json_file(tokenizer_data("kimi/expected.json"));
  ASSERT_EQ(expected["blocks"].size(), 100);
  for (uint64_t seed = 0; const Json& checksum : expected["blocks"]) {
    std::vector<std::string> block(1000);
    for (std::string& text : block) text = seeded_string(seed++);
    ASSERT_EQ(checksum_of_ids(model.tokenizer(), block), checksum) << "before string " << seed;
  }
  for (const Json& text : expected["long_texts"]) {
    EXPECT_EQ(checksum_of_ids(model.tokenizer(), {repeated(text[0].get<std::string>(), text[1])}),
              text[2])
        << text[0];
  }
  const bpe::Regex han(std::string(bpe::han_class()) + "+");
  const std::string everything = every_character();
  std::string matched;
  for (auto run = han.find(everything); run;
       run = han.find(everything, run->data() + run->size() - everything.data())) {
    matched += *run;
  }
  EXPECT_EQ(test::crc32(matched), expected["han"]);
}

TEST(Tiktoken, KnowsWhichTokensAreSpecial) {
  const TextModel model(tokenizer_data("kimi"));
  const std::string text = "[BOS]a<|tool_call_begin|>é<|reserved_token_1255|><|im_end|>";
  const std::vector<Token> ids = model.tokenizer().encode(text, true);
  EXPECT_EQ(model.tokenizer().decode(ids, false), text);
  EXPECT_EQ(model.tokenizer().decode(ids, true), "a<|tool_call_begin|>é");
  EXPECT_EQ(model.info().stop_tokens, std::vector<Token>{1001});
}

TEST(Tiktoken, ReadsAFileAsEditorsSaveItAndNamesADamagedOne) {
  const test::TemporaryFolder folder;
  folder.copy_from(tokenizer_data("kimi"));
  const std::string sound = read_file(folder / "tiktoken.model");
  const auto ids = [&] { return TextModel(folder.path()).tokenizer().encode("the 世界", true); };
  const std::vector<Token> expected = ids();
  std::string saved = "\xEF\xBB\xBF";
  for (const char c : sound) saved += c == '\n' ? " \r\n\r\n" : std::string(1, c);
  folder.write("tiktoken.model", saved);
  EXPECT_EQ(ids(), expected);

  for (const auto& [content, message] : std::initializer_list<std::pair<std::string, const char*>>{
           {"", "no token for the byte"},
           {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
           {sound + "eHh4eHg 1000\n", "'eHh4eHg 1000' is not a token in base64"},
           {sound + "eHh4eHg=\n", "is not a token in base64"},
           {sound + "eHh4eHg= 7\n", "but one has 7"},
           {sound + "eA== 1000\n", "have the same token"},
           {sound + repeated("eHh4", 2000) + " 1000\n", "more than 4096 bytes"},
           {sound + "eHh4eHg= 1000\n", "cannot give [BOS] the id 1000"}}) {
    folder.write("tiktoken.model", content);
    EXPECT_TRUE(fails_with(ids, {"tiktoken.model", message}));
  }
  folder.write("tokenizer_config.json", R"({"tokenizer_class": "QWenTokenizer"})");
  EXPECT_TRUE(fails_with(ids, {"QWenTokenizer"}));
}

TEST(Tokenizer, CharacterClassesEqualTheReference) {
  const std::string everything = every_character();
  for (const auto& [pattern, checksum] : tokenizers_output()["classes"].items()) {
    const bpe::Regex regex(pattern);
    std::string matched;
    for (size_t offset = 0; const auto match = regex.find(everything, offset);) {
      matched += *match;
      offset = match->data() + match->size() - everything.data();
    }
    EXPECT_EQ(test::crc32(matched), checksum.get<uint32_t>()) << pattern;
  }
}

TEST(Tokenizer, ThreadsShareOne) {
  const TextModel model(tokenizer_data("qwen"));
  const Json& checksums = tokenizers_output()["tokenizers"]["qwen"]["checksums"];
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (size_t block = 0; block < 4; ++block) {
    threads.emplace_back([&, block] {
      EXPECT_EQ(block_checksum(model.tokenizer(), block), checksums[block].get<uint32_t>());
    });
  }
}

TEST(Tokenizer, DecodesUnknownIdsAsNothing) {
  const TextModel model(tokenizer_data("gpt2"));
  const Tokenizer& tokenizer = model.tokenizer();
  const std::vector<Token> ids = {-1, *tokenizer.find("a"), tokenizer.size(), 1 << 30};
  EXPECT_EQ(tokenizer.decode(ids, true), "a");
}

TEST(Tokenizer, RejectsTextThatIsNotUtf8) {
  const TextModel model(tokenizer_data("gpt2"));
  for (const char* text : {"\xFF", "a\xE4\xB8", "\xED\xA0\x80", "\xC0\x80", "\xF4\x90\x80\x80"}) {
    EXPECT_TRUE(fails_with([&] { model.tokenizer().encode(text, false); }, {"UTF-8"}));
  }
}

TEST(Tokenizer, TakesTokensFromTheConfig) {
  const Tokenizer tokenizer(read_json_file(tokenizer_data("gpt2/tokenizer.json")),
                            parse_json(R"({"eos_token": {"content": "z"},
                     "added_tokens_decoder": {"2000": {"content": "<new>", "special": true}}})",
                                       "the config"));
  EXPECT_EQ(tokenizer.encode("<new>", false), std::vector<Token>{2000});
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("az<new>", false), true), "a");
}

// SGLang's rule, but for a config without a class, whose `add_bos_token: true` is believed.
TEST(Tokenizer, TheClassDecidesWhetherAddBosTokenCounts) {
  const std::string bos = "<｜begin▁of▁sentence｜>";
  const struct {
    const char* pipeline;  // The post-processor of llama3 adds BOS, and that of deepseek_v3 none.
    Json name;
    Json add_bos_token;
    bool adds;
  } cases[] = {
      {"deepseek_v3", "LlamaTokenizerFast", true, true},
      {"deepseek_v3", "LlamaTokenizer", nullptr, true},
      {"deepseek_v3", "LlamaTokenizerFast", false, false},
      {"deepseek_v3", "PreTrainedTokenizerFast", true, false},
      {"deepseek_v3", nullptr, true, true},
      {"deepseek_v3", nullptr, nullptr, false},
      {"llama3", "LlamaTokenizerFast", true, true},
      {"llama3", "LlamaTokenizerFast", false, false},
      {"llama3", "PreTrainedTokenizerFast", false, true},
  };
  for (const auto& [pipeline, name, add_bos_token, adds] : cases) {
    const Json config = {
        {"bos_token", bos}, {"tokenizer_class", name}, {"add_bos_token", add_bos_token}};
    const Tokenizer tokenizer(read_json_file(tokenizer_data(pipeline) + "/tokenizer.json"), config);
    EXPECT_EQ(tokenizer.decode(tokenizer.encode("a", true), false), adds ? bos + "a" : "a")
        << pipeline << config;
    EXPECT_EQ(tokenizer.encode("a", false).size(), 1);
  }
}

TEST(Tokenizer, TellsEarlyThatATextIsTooLongButNeverWrongly) {
  const TextModel model(tokenizer_data("qwen"));
  const Tokenizer& tokenizer = model.tokenizer();
  // The byte that is not UTF-8 would be an error if it were reached.
  EXPECT_TRUE(tokenizer.overlong_start(repeated("世", 100'000) + "\xFF", 1000));
  // One token in 29 bytes, so that the slices are counted, and cut tokens in two.
  const std::string sparse = repeated("<｜begin▁of▁sentence｜>", 10'000);
  EXPECT_FALSE(tokenizer.overlong_start(sparse, 10'000));
  EXPECT_TRUE(tokenizer.overlong_start(sparse, 9000));
  EXPECT_TRUE(fails_with([&] { tokenizer.encode(std::string(3 << 20, 'x'), false); },
                         {"too long", "a word of 3145728 bytes"}));
}

TEST(Tokenizer, RefusesWhatItLacksByName) {
  const Json original = read_json_file(tokenizer_data("qwen/tokenizer.json"));
  const std::string split = "/pre_tokenizer/pretokenizers/0";
  const struct {
    std::string path;
    Json value;
    std::string named;
  } changes[] = {
      {"/model/type", "Unigram", "Unigram"},
      {"/model/byte_fallback", true, "byte_fallback"},
      {"/model/dropout", 0.1, "dropout"},
      {"/model/end_of_word_suffix", "</w>", "end_of_word_suffix"},
      {"/model/merges/0", "a nowhere", "nowhere"},
      {"/model/vocab/a", -3, "-3"},
      {"/model/vocab", 7, "not a tokenizer"},
      {"/normalizer/type", "NFKC", "NFKC"},
      {"/pre_tokenizer", nullptr, "ByteLevel"},
      {split + "/type", "Metaspace", "Metaspace"},
      {split + "/behavior", "MergedWithNext", "MergedWithNext"},
      {split + "/pattern/Regex", "[a&&b]", "&&"},
      {split + "/pattern/Regex", "\\h+", "\\h"},
      {split + "/pattern/Regex", "\\p{Han}", "Han"},
      {split + "/pattern/Regex", "a*", "empty"},
      {split + "/pattern/Regex", "(a", "does not compile"},
      {"/post_processor/type", "RobertaProcessing", "RobertaProcessing"},
      {"/decoder/type", "WordPiece", "WordPiece"},
  };
  for (const auto& change : changes) {
    Json definition = original;
    definition[Json::json_pointer(change.path)] = change.value;
    EXPECT_TRUE(fails_with([&] { Tokenizer(definition, Json::object()); }, {change.named}));
  }
}

}  // namespace
}  // namespace lockstep
