#include "model/hub.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <future>
#include <map>
#include <mutex>

#include "base/crypto.h"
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
  if (content == "tokens")
    return "de2423c9d1f20f8f077ffcf5882e68bffaf247a3";  // From git hash-object.
  if (content == "first shard")
    return "a3e22cd5cca8db957aece026c784a8a626125cc0402be8f62c8eab5a8065506a";  // From sha256sum.
  // Most small files come with an ETag that is no hash, as from some mirrors.
  return content.size() < 1000 ? fmt::format("x{:x}", hash_bytes(content))
                               : to_hex(sha256(content));
}

std::string download(const std::string& revision = "", ModelFiles files = {}) {
  return resolve_model(kRepo, revision, files, {.first_retry_pause = Milliseconds(1)});
}

// Answers as huggingface.co does: small files come by a redirect within the hub, and weights by
// one to another server.
class HubTest : public ::testing::Test {
 protected:
  HubTest() {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
          "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DOWNLOAD_TIMEOUT",
          "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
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

  std::string shard_blob() const { return in_cache("blobs/" + etag_of(files_.at(kHubShard))); }

  // What a process on another machine has written of the shard, whose lock does not show here.
  std::string leave_partial(const std::string& content) const {
    std::filesystem::create_directories(in_cache("blobs"));
    std::string path = shard_blob() + ".0a1b2c3d.incomplete";
    write_file(path, content);
    return path;
  }

  void expect_no_partial_file() const {
    for (const auto& entry : std::filesystem::directory_iterator(in_cache("blobs"))) {
      EXPECT_NE(entry.path().extension(), ".incomplete") << entry.path();
    }
  }

  std::string answer(const MockRequest& request, bool as_hub) {
    std::unique_lock lock(mutex_);
    std::string special = intercept_ ? intercept_(request, lock) : "";
    if (!special.empty()) return special;
    return as_hub ? answer_as_hub(request) : answer_as_storage(request);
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
    EXPECT_TRUE(fails_with([] { download(); }, {kHubShard, "HTTP 503", "resume"}));
    bytes_per_reply_ = shard_replies_left_ = kPlenty;
    ranges_.clear();
  }

  static constexpr int kPlenty = 1 << 30;
  std::map<std::string, std::string> files_{
      {"config.json", R"({"model_type": "llama"})"},
      {"tokenizer.json", "tokens"},
      {"chat_template.jinja", ""},
      {"special_tokens_map.json", "names"},
      {"additional_chat_templates/tool_use.jinja", "tools"},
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

  // Sees each request first, and answers in place of both servers unless it returns nothing.
  std::function<std::string(const MockRequest&, std::unique_lock<std::mutex>&)> intercept_;
  std::mutex mutex_;  // Held while a request is answered.

  TemporaryFolder home_;
  MockServer storage_{[this](const MockRequest& request) { return answer(request, false); }};
  MockServer hub_{[this](const MockRequest& request) { return answer(request, true); }};
};

TEST_F(HubTest, FillsTheStandardCacheOnce) {
  const std::string folder = download();
  expect_everything_in(folder);
  EXPECT_EQ(read_file(in_cache("refs/main")), commit_);
  EXPECT_TRUE(file_exists(in_cache(".no_exist/" + commit_ + "/tokenizer_config.json")));
  std::string target(200, '\0');
  target.resize(std::max(0L, readlink((folder + "/" + kHubShard).c_str(), target.data(), 200)));
  EXPECT_EQ(target, "../../../blobs/" + etag_of(files_[kHubShard]));

  commit_ = std::string(40, 'b');
  files_["config.json"] = "{}";
  expect_everything_in(download());
  EXPECT_EQ(read_file(in_cache("refs/main")), commit_);
  EXPECT_EQ(ranges_.size(), 1);
}

TEST_F(HubTest, FetchesOnlyWhatIsAskedFor) {
  const std::string folder = download("", {.weights = false, .tokenizer = false});
  EXPECT_TRUE(file_exists(folder + "/config.json"));
  EXPECT_FALSE(file_exists(folder + "/tokenizer.json"));
  EXPECT_FALSE(file_exists(folder + "/a.safetensors"));
}

TEST_F(HubTest, TakesABranchOrACommit) {
  branch_ = "refs%2Fpr%2F1";
  expect_everything_in(download("refs/pr/1"));
  EXPECT_EQ(read_file(in_cache("refs/refs/pr/1")), commit_);
  expect_everything_in(download(commit_));
  EXPECT_TRUE(fails_with([] { download("v2"); }, {"revision v2"}));
  EXPECT_TRUE(fails_with([] { download("../x"); }, {"not a branch"}));
}

TEST_F(HubTest, SendsTheTokenToTheHubAlone) {
  authorization_ = "Bearer from-file";
  EXPECT_TRUE(fails_with([] { download(); }, {"HTTP 401", "HF_TOKEN"}));
  home_.write("token", "from-file\n");
  EXPECT_NO_THROW(download("", {.weights = false}));
  authorization_ = "Bearer from-variable";
  setenv("HF_TOKEN", "from-variable", 1);
  expect_everything_in(download());
}

TEST_F(HubTest, ResumesAcrossRunsAndBrokenConnections) {
  interrupt_a_download();
  bytes_per_reply_ = 40000;
  expect_everything_in(download());
  EXPECT_EQ(ranges_, (std::vector<std::string>{"bytes=1000-", "bytes=41000-", "bytes=81000-"}));
  expect_no_partial_file();
}

TEST_F(HubTest, StartsAgainIfTheServerIgnoresRanges) {
  interrupt_a_download();
  honours_ranges_ = false;
  expect_everything_in(download());
}

TEST_F(HubTest, TwoAtOnceDownloadEachFileOnce) {
  bytes_per_reply_ = 1000;  // Slow enough for the two to meet.
  auto other = std::async(std::launch::async, [] { return download(); });
  expect_everything_in(download());
  expect_everything_in(other.get());
  EXPECT_EQ(std::ssize(ranges_), ceil_div(std::ssize(files_[kHubShard]), 1000));
}

TEST_F(HubTest, LeavesAloneWhatAnotherMachineIsWriting) {
  const std::string& content = files_[kHubShard];
  const std::string partial = leave_partial(content.substr(0, 5000));
  bool finished = false;
  const auto finish_once_seen = [&](int64_t done, int64_t total) {
    if (total - done != std::ssize(content) - 5000 || std::exchange(finished, true)) return;
    EXPECT_EQ(std::filesystem::file_size(partial), 5000);
    write_file(partial, content);
    std::filesystem::rename(partial, shard_blob());
  };
  expect_everything_in(resolve_model(kRepo, "", {}, {.on_progress = finish_once_seen}));
  EXPECT_TRUE(ranges_.empty());
}

TEST_F(HubTest, TakesOverFromAFrozenWriterWithoutSharingItsFile) {
  setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1", 1);
  const std::string partial = leave_partial(files_[kHubShard].substr(0, 5000));
  const std::string locks = home_ / "hub/.locks/models--acme--tiny/";
  std::filesystem::create_directories(locks);
  const UniqueFd lock(creat((locks + etag_of(files_[kHubShard]) + ".lock").c_str(), 0664));
  ASSERT_EQ(flock(lock.get(), LOCK_EX), 0);
  const UniqueFd frozen(open(partial.c_str(), O_WRONLY));
  const std::string folder = download();
  write_all(frozen.get(), "it wakes up", partial);
  expect_everything_in(folder);
  EXPECT_EQ(ranges_, std::vector<std::string>{"bytes=5000-"});
  expect_no_partial_file();
}

TEST_F(HubTest, DownloadsAgainWhatWasLeftDamaged) {
  const std::string partial = leave_partial(std::string(5000, '\0'));
  std::filesystem::last_write_time(
      partial, std::filesystem::file_time_type::clock::now() - std::chrono::hours(1));
  expect_everything_in(download());
  EXPECT_EQ(ranges_, (std::vector<std::string>{"bytes=5000-", ""}));
}

TEST_F(HubTest, NeverCachesWhatDoesNotMatchItsHash) {
  for (const std::string name : {"tokenizer.json", "a.safetensors"}) {
    intercept_ = [&](const MockRequest& request, auto&) {
      if (request.method != "GET" || !request.path.ends_with(name)) return std::string();
      return reply(200, "", std::string(files_[name].size(), '?'));
    };
    EXPECT_TRUE(fails_with([] { download(); }, {name, "does not match its hash"}));
    EXPECT_FALSE(file_exists(in_cache("blobs/" + etag_of(files_[name]))));
  }
  intercept_ = nullptr;
  expect_everything_in(download());
  expect_no_partial_file();
}

TEST_F(HubTest, DownloadsFilesSideBySide) {
  std::condition_variable arrival;
  int waiting = 0;
  intercept_ = [&](const MockRequest& request, std::unique_lock<std::mutex>& lock) {
    if (request.path != "/a.safetensors" && request.path != "/weights/b.safetensors") return "";
    ++waiting;
    arrival.notify_all();
    EXPECT_TRUE(arrival.wait_for(lock, std::chrono::seconds(20), [&] { return waiting >= 2; }));
    return "";
  };
  std::pair<int64_t, int64_t> last;
  const auto note = [&](int64_t done, int64_t total) { last = {done, total}; };
  expect_everything_in(resolve_model(kRepo, "", {}, {.on_progress = note}));
  int64_t bytes = 0;
  for (const auto& [name, content] : files_) bytes += name.ends_with(".bin") ? 0 : content.size();
  EXPECT_EQ(last, std::pair(bytes, bytes));
}

TEST_F(HubTest, OutlastsAFailureOfEveryRequest) {
  for (const std::string& failure : {reply(429), reply(500, "", "sorry"), std::string("HTTP/")}) {
    std::filesystem::remove_all(home_ / "hub");
    std::map<std::string, int> seen;
    intercept_ = [&](const MockRequest& request, auto&) {
      return seen[request.method + request.path]++ == 0 ? failure : "";
    };
    expect_everything_in(download());
  }
}

TEST_F(HubTest, WaitsAsLongAsTheHubAsks) {
  const auto date_in_3_s = [] {
    const std::time_t then = std::time(nullptr) + 3;
    std::string text(64, '\0');
    text.resize(std::strftime(text.data(), 64, "%a, %d %b %Y %H:%M:%S GMT", std::gmtime(&then)));
    return text;
  };
  for (const char* header : {"Retry-After: 1", "Retry-After: {}", R"(RateLimit: "api";r=0;t=1)"}) {
    std::vector<Clock::time_point> times;
    intercept_ = [&](const MockRequest&, auto&) {
      times.push_back(Clock::now());
      const std::string line = fmt::format(fmt::runtime(header), date_in_3_s());
      return times.size() == 1 ? reply(429, line + "\r\n") : "";
    };
    std::filesystem::remove_all(home_ / "hub");
    download("", {.weights = false});
    EXPECT_GE(times.at(1) - times.at(0), std::chrono::seconds(1)) << header;
  }
  intercept_ = [](const MockRequest&, auto&) { return reply(429, "Retry-After: 86400\r\n"); };
  EXPECT_TRUE(fails_with([] { download(); }, {"HTTP 429", "a pause of 86400 s"}));
}

TEST_F(HubTest, DoesNotPassOffACopyThatLacksAFile) {
  download("", {.weights = false});
  std::filesystem::remove(in_cache("snapshots/" + commit_ + "/chat_template.jinja"));
  files_["chat_template.jinja"] = "{{ messages }}";
  intercept_ = [](const MockRequest& request, auto&) {
    return request.method == "GET" ? reply(503) : "";
  };
  EXPECT_TRUE(fails_with([] { download("", {.weights = false}); }, {"chat_template.jinja", "503"}));
}

TEST_F(HubTest, FallsBackOnTheCache) {
  const std::string folder = download("", {.weights = false});
  hub_is_down_ = true;
  EXPECT_EQ(download("", {.weights = false}), folder);
  EXPECT_TRUE(fails_with([] { download(); }, {hub_.url(), "check the network"}));

  hub_is_down_ = false;
  setenv("HF_HUB_OFFLINE", "True", 1);
  EXPECT_EQ(download("", {.weights = false}), folder);
  EXPECT_TRUE(fails_with([] { download(); }, {"weights", "HF_HUB_OFFLINE"}));
}

TEST_F(HubTest, TakesKimisVocabularyInPlaceOfATokenizerJson) {
  files_.erase("tokenizer.json");
  files_["tiktoken.model"] = "ranks";
  EXPECT_EQ(read_file(download() + "/tiktoken.model"), "ranks");
}

TEST_F(HubTest, NamesWhatTheRepositoryLacks) {
  files_.erase("a.safetensors");
  EXPECT_TRUE(fails_with([] { download(); }, {"has no a.safetensors"}));
  commit_ = std::string(40, 'b');
  files_.erase("tokenizer.json");
  EXPECT_TRUE(fails_with([] { download(); }, {"--skip-tokenizer-init"}));
  commit_ = "not-a-commit";
  EXPECT_TRUE(fails_with([] { download(); }, {"without a usable commit"}));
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
