#include "model/hub_download.h"

#include <algorithm>
#include <deque>
#include <future>

#include "base/log.h"
#include "base/progress_bar.h"
#include "model/hub_blob.h"

namespace lockstep {
namespace {

constexpr int kConnections = 8;  // As huggingface_hub's snapshot_download has.
// In a row, with nothing gained. Until the hub has answered once, it may be a machine with no
// network and a mistyped folder.
constexpr int kAttempts = 8;
constexpr int kAttemptsAtFirst = 4;
constexpr std::chrono::seconds kLongestRetryAfter{600};
constexpr Milliseconds kPollInterval{100};
constexpr int64_t kLoggedBytes = 16 << 20;

}  // namespace

HubDownload::HubDownload(const std::string& repo, const HubSettings& settings,
                         const HubCache& cache, const DownloadOptions& options, bool has_fallback)
    : repo_(repo),
      settings_(settings),
      cache_(cache),
      options_(options),
      attempts_(has_fallback ? 1 : kAttemptsAtFirst) {
  while (std::ssize(clients_) < kConnections) clients_.emplace_back(settings, stop_.get_token());
  if (options_.on_progress) options_.on_progress(0, 0);
}

std::string HubDownload::find_commit(const std::string& revision) {
  HubClient& client = clients_.front();
  const RemoteFile config = describe(client, client.url_of(repo_, revision, kConfigFile));
  if (config.status == 404) {
    fail_input(
        "{} is not a folder here, and {} has no such model at revision {}; check the spelling",
        repo_, settings_.endpoint, revision);
  }
  return config.commit;
}

std::optional<std::string> HubDownload::fetch(const std::string& commit, const FileSet& files) {
  std::list<File> wanted;
  for (const bool required : {true, false}) {
    for (const std::string& name : required ? files.required : files.optional) {
      if (cache_.has(commit, name) || (!required && cache_.known_absent(commit, name))) continue;
      File& file = wanted.emplace_back();
      file.name = name;
      file.required = required;
      file.url = clients_.front().url_of(repo_, commit, name);
    }
  }
  const auto look_up = [&](HubClient& client, File& file) {
    file.remote = describe(client, file.url);
    return true;
  };
  work_through(wanted, look_up, [] {});
  int64_t bytes = 0;
  for (const File& file : wanted) {
    if (file.remote.status == 200) {
      bytes += std::max<int64_t>(0, file.remote.size);
    } else if (file.required) {
      return file.name;
    } else if (file.remote.commit == commit) {  // Or it may be a mirror that lacks the file.
      cache_.note_absent(commit, file.name);
    }
  }
  wanted.remove_if([](const File& file) { return file.remote.status != 200; });
  if (bytes >= kLoggedBytes) {
    log::info("downloading {} file(s) of {} ({})", wanted.size(), repo_, format_bytes(bytes));
  }

  has_found_files_ |= !wanted.empty();
  ProgressBar bar("downloading " + repo_);
  const auto report = [&] {
    int64_t done = 0;
    for (const File& file : wanted) done += file.bytes;
    bar.update(done, bytes);
    if (options_.on_progress) options_.on_progress(earlier_bytes_ + done, earlier_bytes_ + bytes);
  };
  const auto store = [&](HubClient& client, File& file) {
    if (!try_to_store(client, file)) return false;
    cache_.link(commit, file.name, file.remote.etag);
    file.bytes = std::max<int64_t>(0, file.remote.size);
    return true;
  };
  work_through(wanted, store, report);
  report();
  earlier_bytes_ += bytes;
  return std::nullopt;
}

void HubDownload::work_through(std::list<File>& files,
                               const std::function<bool(HubClient&, File&)>& step,
                               const std::function<void()>& while_waiting) {
  std::deque<File*> queue;
  for (File& file : files) queue.push_back(&file);
  // Puts `unfinished` last, if there is one, and takes the first.
  const auto next = [&](File* unfinished) -> File* {
    const std::scoped_lock lock(mutex_);
    if (unfinished != nullptr) queue.push_back(unfinished);
    if (queue.empty()) return nullptr;
    File* first = queue.front();
    queue.pop_front();
    return first;
  };
  const auto work = [&](HubClient& client) {
    try {
      for (File* file = next(nullptr); file != nullptr;) {
        const bool finished = step(client, *file);
        if (!finished) pause(kPollInterval);
        file = next(finished ? nullptr : file);
      }
    } catch (...) {
      if (stop_.request_stop()) throw;  // Later failures only follow from the first.
    }
  };
  std::vector<std::future<void>> workers;
  for (size_t i = 0; i < std::min(files.size(), clients_.size()); ++i) {
    workers.push_back(std::async(std::launch::async, work, std::ref(clients_[i])));
  }
  try {
    for (std::future<void>& worker : workers) {
      while (worker.wait_for(kPollInterval) != std::future_status::ready) while_waiting();
      worker.get();
    }
  } catch (...) {
    stop_.request_stop();
    throw;
  }
}

// The status is 200 or 404.
RemoteFile HubDownload::describe(HubClient& client, const std::string& url) {
  RemoteFile remote;
  retry([&] { remote = client.describe(url); });
  attempts_ = kAttempts;
  if (remote.status == 401 || remote.status == 403) {
    fail_input(
        "{} is not a folder here, and {} refuses it (HTTP {}); check the spelling, or set "
        "HF_TOKEN if the model is private or gated",
        repo_, settings_.endpoint, remote.status);
  }
  if (remote.status != 200 && remote.status != 404) {
    fail(ErrorKind::kPeer, "{} answered HTTP {}", url, remote.status);
  }
  if (remote.status == 200 && !(is_commit(remote.commit) && is_plain_name(remote.etag))) {
    fail(ErrorKind::kPeer, "{} came without a usable commit and ETag", url);
  }
  return remote;
}

// False while the blob is another process's to finish. One that stops writing is taken over from.
bool HubDownload::try_to_store(HubClient& client, File& file) {
  const auto stored = [&] { return file_exists(cache_.blob(file.remote.etag)); };
  if (stored()) return true;
  BlobWriter blob(cache_, file.remote.etag);
  if (stored()) return true;
  const int64_t elsewhere = blob.bytes_elsewhere();
  if (file.bytes.exchange(elsewhere) != elsewhere || !file.grew_elsewhere) {
    file.grew_elsewhere = Clock::now();
  }
  const std::chrono::seconds idle = settings_.download_timeout;
  if (blob.busy_elsewhere(idle) && Clock::now() - *file.grew_elsewhere < idle) return false;
  try {
    blob.start();
    receive(client, file, blob);
    blob.publish();
  } catch (const Error&) {
    // Whoever took over while this one paused has deleted its partial file.
    if (!stored()) throw;
  }
  return stored();
}

void HubDownload::receive(HubClient& client, File& file, BlobWriter& blob) {
  const int64_t size = file.remote.size;
  const auto take = [&](int64_t offset, std::string_view bytes) {
    if (offset == 0) blob.clear();
    if (size >= 0 && offset + std::ssize(bytes) > size) {
      blob.clear();
      throw TransientHubError(fmt::format("{} gave more than its {} bytes", file.url, size));
    }
    blob.append(bytes);
    file.bytes = blob.size();
  };
  const auto attempt = [&] {
    if (blob.size() > size) blob.clear();  // Also where the size is unknown.
    if (blob.size() != size) client.get(file.url, blob.size(), take);
    if (size < 0 || blob.size() == size) return;
    throw TransientHubError(fmt::format("{} gave {} of {} bytes", file.url, blob.size(), size));
  };
  // The first time, the fault may lie in what an earlier run left.
  for (const bool last : {false, true}) {
    retry(attempt, &file.bytes);
    if (blob.matches_etag()) return;
    blob.clear();
    file.bytes = 0;
    if (!last) log::warning("{} does not match its hash, and is downloaded again", file.name);
  }
  fail(ErrorKind::kPeer, "{} has twice arrived with content that does not match its hash, {}",
       file.url, file.remote.etag);
}

void HubDownload::retry(const std::function<void()>& attempt, const std::atomic<int64_t>* bytes) {
  int64_t highest = bytes != nullptr ? bytes->load() : 0;
  Milliseconds backoff{0};
  for (int failures = 0;;) {
    pause(backoff);
    try {
      return attempt();
    } catch (const TransientHubError& error) {
      const bool gained = bytes != nullptr && *bytes > highest;
      if (gained) highest = *bytes;
      failures = gained ? 0 : failures + 1;
      if (failures >= attempts_ || stop_.stop_requested()) throw;
      backoff = options_.first_retry_pause * ((1 << failures) / 2);
      const std::chrono::seconds asked = error.retry_after.value_or(std::chrono::seconds(0));
      if (asked > kLongestRetryAfter) {
        fail(ErrorKind::kPeer, "{}, and asks for a pause of {} s", error.what(), asked.count());
      }
      if (failures > 0) {
        log::warning("{}; trying again in {:g} s", error.what(),
                     std::chrono::duration<double>(std::max<Milliseconds>(backoff, asked)).count());
      }
      const std::scoped_lock lock(mutex_);
      quiet_until_ = std::max(quiet_until_, Clock::now() + asked);
    }
  }
}

// Throws once another thread has failed.
void HubDownload::pause(Milliseconds least) {
  const Clock::time_point end = Clock::now() + least;
  std::unique_lock lock(mutex_);
  while (!stop_.stop_requested()) {
    const Clock::time_point until = std::max(end, quiet_until_);
    if (Clock::now() >= until) return;
    sleepers_.wait_until(lock, stop_.get_token(), until, [] { return false; });
  }
  fail(ErrorKind::kPeer, "the download was stopped");
}

}  // namespace lockstep
