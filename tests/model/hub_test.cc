#include "model/hub.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <map>

#include "model/mock_server.h"
#include "model/support.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

constexpr const char* kRepo = "acme/tiny";
constexpr const char* kHubShard = "weights/b.safetensors";

std::string reply(int status, const std::string& headers = "", std::string_view body = "") {
  return fmt::format("HTTP/1.1 {} \r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}", status,
                     body.size(), headers, body);
}

std::string etag_of(const std::string& content) {
  return fmt::format("{:x}", hash_bytes(content));
}

// Answers as huggingface.co does: small files come by a redirect within the hub, and weights by
// one to another server.
class HubTest : public ::testing::Test {
 protected:
  HubTest() {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
          "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"}) {
      unsetenv(name);
    }
    setenv("HF_HOME", home_.path().c_str(), 1);
    setenv("HF_ENDPOINT", (hub_.url() + "/").c_str(), 1);
    setenv("no_proxy", "127.0.0.1", 1);
    for (int i = 0; i < 20000; ++i) files_[kHubShard] += std::to_string(i);
  }

  std::string in_cache(const std::string& path) const {
    return home_ / ("hub/models--acme--tiny/" + path);
  }

  void expect_everything_in(const std::string& folder) const {
    EXPECT_EQ(folder, in_cache("snapshots/" + commit_));
    for (const auto& [name, content] : files_) {
      const std::string path = fmt::format("{}/{}", folder, name);
      if (name.ends_with(".bin")) {
        EXPECT_FALSE(file_exists(path));
      } else {
        EXPECT_TRUE(read_file(path) == content) << name;
      }
    }
  }

  std::string answer_as_hub(const MockRequest& request) {
    if (hub_is_down_) return "";
    if (request.header("Authorization") != authorization_) return reply(401);
    const std::string known = "X-Repo-Commit: " + commit_ + "\r\n";
    if (request.path.starts_with("/small/")) {
      const std::string& content = files_.at(request.path.substr(7));
      return reply(200, known + fmt::format("ETag: W/\"{}\"\r\n", etag_of(content)), content);
    }
    for (const std::string& revision : {commit_, branch_}) {
      const std::string prefix = fmt::format("/{}/resolve/{}/", kRepo, revision);
      if (!request.path.starts_with(prefix)) continue;
      const std::string name = request.path.substr(prefix.size());
      if (!files_.contains(name)) return reply(404, known);
      if (!name.ends_with(".safetensors")) return reply(307, "Location: /small/" + name + "\r\n");
      return reply(302, fmt::format("{}X-Linked-Etag: \"{}\"\r\nX-Linked-Size: {}\r\n"
                                    "Location: {}/{}\r\n",
                                    known, etag_of(files_[name]), files_[name].size(),
                                    storage_.url(), name));
    }
    return reply(404);
  }

  std::string answer_as_storage(const MockRequest& request) {
    EXPECT_EQ(request.header("Authorization"), "");
    const std::string name = request.path.substr(1);
    const std::string& content = files_.at(name);
    if (name != kHubShard) return reply(200, "", content);
    const std::string range = request.header("Range");
    ranges_.push_back(range);
    if (shard_replies_left_-- <= 0) return reply(503);
    const size_t first = range.empty() || !honours_ranges_ ? 0 : std::stoul(range.substr(6));
    const std::string whole = reply(first > 0 ? 206 : 200, "", content.substr(first));
    return whole.substr(0, whole.find("\r\n\r\n") + 4 + bytes_per_reply_);
  }

  // Leaves the first 1000 bytes of the shard in the cache, and the storage sound again.
  void interrupt_a_download() {
    bytes_per_reply_ = 1000;
    shard_replies_left_ = 1;
    EXPECT_TRUE(fails_with([] { resolve_model(kRepo); }, {kHubShard, "HTTP 503", "resume"}));
    bytes_per_reply_ = shard_replies_left_ = kPlenty;
    ranges_.clear();
  }

  static constexpr int kPlenty = 1 << 30;
  std::map<std::string, std::string> files_{
      {"config.json", R"({"model_type": "llama"})"},
      {"tokenizer.json", "tokens"},
      {"chat_template.jinja", ""},
      {"model.safetensors.index.json",
       R"({"weight_map": {"x": "a.safetensors", "y": "weights/b.safetensors"}})"},
      {"a.safetensors", "first shard"},
      {"pytorch_model.bin", "not wanted"}};
  std::string commit_ = std::string(40, 'a');
  std::string branch_ = "main";
  std::string authorization_;
  bool hub_is_down_ = false;
  bool honours_ranges_ = true;
  int bytes_per_reply_ = kPlenty;
  int shard_replies_left_ = kPlenty;
  std::vector<std::string> ranges_;  // Of each request for kHubShard.

  TemporaryFolder home_;
  MockServer storage_{[this](const MockRequest& request) { return answer_as_storage(request); }};
  MockServer hub_{[this](const MockRequest& request) { return answer_as_hub(request); }};
};

TEST_F(HubTest, FillsTheStandardCacheOnce) {
  const std::string folder = resolve_model(kRepo);
  expect_everything_in(folder);
  EXPECT_EQ(read_file(in_cache("refs/main")), commit_);
  EXPECT_TRUE(file_exists(in_cache(".no_exist/" + commit_ + "/tokenizer_config.json")));
  std::string target(200, '\0');
  target.resize(std::max(0L, readlink((folder + "/" + kHubShard).c_str(), target.data(), 200)));
  EXPECT_EQ(target, "../../../blobs/" + etag_of(files_[kHubShard]));

  commit_ = std::string(40, 'b');
  files_["config.json"] = "{}";
  expect_everything_in(resolve_model(kRepo));
  EXPECT_EQ(read_file(in_cache("refs/main")), commit_);
  EXPECT_EQ(ranges_.size(), 1);
}

TEST_F(HubTest, FetchesOnlyWhatIsAskedFor) {
  const std::string folder = resolve_model(kRepo, "", {.weights = false, .tokenizer = false});
  EXPECT_TRUE(file_exists(folder + "/config.json"));
  EXPECT_FALSE(file_exists(folder + "/tokenizer.json"));
  EXPECT_FALSE(file_exists(folder + "/a.safetensors"));
}

TEST_F(HubTest, TakesABranchOrACommit) {
  branch_ = "refs%2Fpr%2F1";
  expect_everything_in(resolve_model(kRepo, "refs/pr/1"));
  EXPECT_EQ(read_file(in_cache("refs/refs/pr/1")), commit_);
  expect_everything_in(resolve_model(kRepo, commit_));
  EXPECT_TRUE(fails_with([] { resolve_model(kRepo, "v2"); }, {"revision v2"}));
  EXPECT_TRUE(fails_with([] { resolve_model(kRepo, "../x"); }, {"not a branch"}));
}

TEST_F(HubTest, SendsTheTokenToTheHubAlone) {
  authorization_ = "Bearer from-file";
  EXPECT_TRUE(fails_with([] { resolve_model(kRepo); }, {"HTTP 401", "HF_TOKEN"}));
  home_.write("token", "from-file\n");
  EXPECT_NO_THROW(resolve_model(kRepo, "", {.weights = false}));
  authorization_ = "Bearer from-variable";
  setenv("HF_TOKEN", "from-variable", 1);
  expect_everything_in(resolve_model(kRepo));
}

TEST_F(HubTest, ResumesAcrossRunsAndBrokenConnections) {
  interrupt_a_download();
  bytes_per_reply_ = 40000;
  expect_everything_in(resolve_model(kRepo));
  EXPECT_EQ(ranges_, (std::vector<std::string>{"bytes=1000-", "bytes=41000-", "bytes=81000-"}));
}

TEST_F(HubTest, StartsAgainIfTheServerIgnoresRanges) {
  interrupt_a_download();
  honours_ranges_ = false;
  expect_everything_in(resolve_model(kRepo));
}

TEST_F(HubTest, TwoAtOnceDownloadEachFileOnce) {
  bytes_per_reply_ = 1000;  // Slow enough for the two to meet.
  auto other = std::async(std::launch::async, [] { return resolve_model(kRepo); });
  expect_everything_in(resolve_model(kRepo));
  expect_everything_in(other.get());
  EXPECT_EQ(std::ssize(ranges_), ceil_div(std::ssize(files_[kHubShard]), 1000));
}

TEST_F(HubTest, FallsBackOnTheCache) {
  const std::string folder = resolve_model(kRepo, "", {.weights = false});
  hub_is_down_ = true;
  EXPECT_EQ(resolve_model(kRepo, "", {.weights = false}), folder);
  EXPECT_TRUE(fails_with([] { resolve_model(kRepo); }, {hub_.url(), "check the network"}));

  hub_is_down_ = false;
  setenv("HF_HUB_OFFLINE", "True", 1);
  EXPECT_EQ(resolve_model(kRepo, "", {.weights = false}), folder);
  EXPECT_TRUE(fails_with([] { resolve_model(kRepo); }, {"weights", "HF_HUB_OFFLINE"}));
}

TEST_F(HubTest, NamesWhatTheRepositoryLacks) {
  files_.erase("a.safetensors");
  EXPECT_TRUE(fails_with([] { resolve_model(kRepo); }, {"has no a.safetensors"}));
  commit_ = std::string(40, 'b');
  files_.erase("tokenizer.json");
  EXPECT_TRUE(fails_with([] { resolve_model(kRepo); }, {"--skip-tokenizer-init"}));
  commit_ = "not-a-commit";
  EXPECT_TRUE(fails_with([] { resolve_model(kRepo); }, {"without a usable commit"}));
}

TEST_F(HubTest, TellsAMistypedFolderFromAnId) {
  EXPECT_EQ(resolve_model("tests/reference"), "tests/reference");
  for (const char* name : {"./tests/referenze", "/no/such", "tests/reference/lama", "lama", ""}) {
    EXPECT_TRUE(fails_with([&] { resolve_model(name); }, {name, "does not exist"}));
  }
  EXPECT_TRUE(fails_with([] { resolve_model("tests/referenze"); }, {"is not a folder here"}));
  EXPECT_TRUE(fails_with([] { resolve_model("CMakeLists.txt"); }, {"is a file"}));
}

}  // namespace
}  // namespace lockstep::test
