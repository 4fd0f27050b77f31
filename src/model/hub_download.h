#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "model/hub.h"
#include "model/hub_cache.h"
#include "model/hub_client.h"

namespace lockstep {

class BlobWriter;

inline constexpr const char* kConfigFile = "config.json";

struct FileSet {
  std::vector<std::string> required;
  std::vector<std::string> optional;
};

// Brings files of one repository into the cache, several at a time. It tries again after a failure
// that may pass, and leaves a file to another process that is already downloading it. After it has
// thrown, it is of no further use.
class HubDownload {
 public:
  // The references outlive it. With `has_fallback`, a hub that fails at first is not asked again.
  HubDownload(const std::string& repo, const HubSettings& settings, const HubCache& cache,
              const DownloadOptions& options, bool has_fallback);

  std::string find_commit(const std::string& revision);
  // Returns a required file that the commit lacks, before it downloads any.
  std::optional<std::string> fetch(const std::string& commit, const FileSet& files);
  // Whether the hub has shown a file that the cache lacked.
  bool has_found_files() const { return has_found_files_; }

 private:
  struct File {
    std::string name;
    bool required = false;
    std::string url;
    RemoteFile remote;
    std::atomic<int64_t> bytes = 0;  // That have arrived, here or in another process.
    std::optional<Clock::time_point> grew_elsewhere;
  };

  // Calls `step` for each file on a few threads, and again later while it returns false.
  void work_through(std::list<File>& files, const std::function<bool(HubClient&, File&)>& step,
                    const std::function<void()>& while_waiting);
  RemoteFile describe(HubClient& client, const std::string& url);
  bool try_to_store(HubClient& client, File& file);
  void receive(HubClient& client, File& file, BlobWriter& blob);
  // A failure is not counted if `bytes`, if given, has passed its highest value.
  void retry(const std::function<void()>& attempt, const std::atomic<int64_t>* bytes = nullptr);
  void pause(Milliseconds least);

  const std::string& repo_;
  const HubSettings& settings_;
  const HubCache& cache_;
  const DownloadOptions& options_;
  std::atomic<int> attempts_;
  std::stop_source stop_;  // Requested by the first thread to fail.
  std::vector<HubClient> clients_;
  bool has_found_files_ = false;
  int64_t earlier_bytes_ = 0;  // Of the calls of fetch() that have returned.

  std::mutex mutex_;
  std::condition_variable_any sleepers_;
  Clock::time_point quiet_until_;  // One Retry-After holds for all threads.
};

}  // namespace lockstep
