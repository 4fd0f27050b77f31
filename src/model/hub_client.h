#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "base/error.h"
#include "model/hub_settings.h"

namespace lockstep {

// What a hub says about a file. The strings are empty where it says nothing.
struct RemoteFile {
  int status = 0;  // Of HTTP; a redirect to the file's storage counts as 200.
  std::string commit;
  std::string etag;
  int64_t size = -1;  // -1 if unknown.
};

// A failure that another attempt may not have: a broken or silent connection, or HTTP 408, 429 or
// 5xx.
struct TransientHubError : Error {
  explicit TransientHubError(const std::string& message,
                             std::optional<std::chrono::seconds> wait = {})
      : Error(ErrorKind::kPeer, message), retry_after(wait) {}

  std::optional<std::chrono::seconds> retry_after;  // How long the hub has asked to be left alone.
};

// One thread's HTTP connection to the hub. The token goes to that host alone.
class HubClient {
 public:
  // `settings` outlives it. Once `stop` is requested, a request fails within a second.
  HubClient(const HubSettings& settings, std::stop_token stop);

  std::string url_of(const std::string& repo, const std::string& revision,
                     const std::string& file) const;

  RemoteFile describe(const std::string& url);
  // Asks for the file from byte `first` on, and hands `take` each block with its offset. The first
  // offset is 0 if the server ignores ranges.
  void get(const std::string& url, int64_t first,
           const std::function<void(int64_t offset, std::string_view bytes)>& take);

 private:
  void prepare(const std::string& url, std::chrono::seconds timeout);
  void throw_if_transient(const std::string& url, int code) const;
  std::optional<std::chrono::seconds> retry_after() const;
  int status() const;
  std::string header(const char* name) const;

  const HubSettings& settings_;
  std::stop_token stop_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace lockstep
