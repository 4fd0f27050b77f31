#include "model/hub_client.h"

#include <charconv>
#include <exception>
#include <utility>

#include "net/libcurl.h"

namespace lockstep {
namespace {

constexpr long kMaxRedirects = 10;
constexpr long kConnectSeconds = 10;

int64_t leading_number(std::string_view text, int64_t otherwise) {
  std::from_chars(text.data(), text.data() + text.size(), otherwise);
  return otherwise;
}

// As in "https://host:port/", from an address that may go on with a path.
std::string origin_of(const std::string& url) {
  const size_t scheme = url.find("://");
  return url.substr(0, url.find('/', scheme == std::string::npos ? 0 : scheme + 3)) + "/";
}

// Carries an exception past libcurl, which is C.
struct BodyReceiver {
  std::function<void(std::string_view)> take;
  std::exception_ptr failure;

  static size_t receive(char* data, size_t /*unit*/, size_t bytes, void* address) {
    auto& self = *static_cast<BodyReceiver*>(address);
    try {
      self.take({data, bytes});
      return bytes;
    } catch (...) {
      self.failure = std::current_exception();
      return 0;
    }
  }
};

int abort_if_stopped(void* stop, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return static_cast<std::stop_token*>(stop)->stop_requested() ? 1 : 0;
}

}  // namespace

HubClient::HubClient(const HubSettings& settings, std::stop_token stop)
    : settings_(settings),
      stop_(std::move(stop)),
      curl_(libcurl().easy_init(), libcurl().easy_cleanup) {
  if (!curl_) fail(ErrorKind::kSystem, "libcurl could not start");
}

std::string HubClient::url_of(const std::string& repo, const std::string& revision,
                              const std::string& file) const {
  const auto escape = [&](const std::string& text) {
    const std::unique_ptr<char, void (*)(void*)> escaped(
        libcurl().easy_escape(curl_.get(), text.data(), static_cast<int>(text.size())),
        libcurl().free);
    return std::string(escaped.get());
  };
  std::string name = escape(file);
  for (size_t at = name.find("%2F"); at != std::string::npos; at = name.find("%2F", at)) {
    name.replace(at, 3, "/");
  }
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repo, escape(revision), name);
}

void HubClient::prepare(const std::string& url, std::chrono::seconds timeout) {
  CURL* curl = curl_.get();
  libcurl().easy_reset(curl);
  libcurl().easy_setopt(curl, CURLOPT_URL, url.c_str());
  libcurl().easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  libcurl().easy_setopt(curl, CURLOPT_USERAGENT, "lockstep");
  libcurl().easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  libcurl().easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  libcurl().easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  libcurl().easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, static_cast<long>(timeout.count()));
  libcurl().easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  libcurl().easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, abort_if_stopped);
  libcurl().easy_setopt(curl, CURLOPT_XFERINFODATA, &stop_);
  if (!settings_.token.empty()) {
    // libcurl withholds this once a redirect changes the host, port or scheme.
    libcurl().easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    libcurl().easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  }
  if (!settings_.certificates.empty()) {
    libcurl().easy_setopt(curl, CURLOPT_CAINFO, settings_.certificates.c_str());
  }
}

void HubClient::throw_if_transient(const std::string& url, int code) const {
  if (status() == 408 || status() == 429 || status() >= 500) {
    throw TransientHubError(fmt::format("{} answered HTTP {}", url, status()), retry_after());
  }
  if (code == CURLE_OK) return;
  throw TransientHubError(fmt::format("cannot fetch {}: {}", url,
                                      libcurl().easy_strerror(static_cast<CURLcode>(code))));
}

std::optional<std::chrono::seconds> HubClient::retry_after() const {
  // huggingface.co gives the end of its window instead, as in: RateLimit: "resolvers";r=0;t=55
  std::string limit = header("RateLimit");
  std::erase(limit, ' ');
  constexpr std::string_view kSpent = ";r=0;t=";
  if (const size_t at = limit.find(kSpent); status() == 429 && at != std::string::npos) {
    return std::chrono::seconds(leading_number(limit.substr(at + kSpent.size()), 0));
  }
  curl_off_t seconds = 0;  // libcurl reads both a number and a date.
  libcurl().easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &seconds);
  if (seconds <= 0) return std::nullopt;
  return std::chrono::seconds(seconds);
}

int HubClient::status() const {
  long status = 0;
  libcurl().easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

std::string HubClient::header(const char* name) const {
  curl_header* found = nullptr;
  return libcurl().easy_header(curl_.get(), name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK
             ? found->value
             : "";
}

RemoteFile HubClient::describe(const std::string& url) {
  CURL* curl = curl_.get();
  prepare(url, settings_.describe_timeout);
  libcurl().easy_setopt(curl, CURLOPT_NOBODY, 1L);
  // Only the hub knows the commit, so follow it to a renamed repository or its own cache, but not
  // to the storage of a large file.
  for (long hops = 0;; ++hops) {
    throw_if_transient(
        url, hops < kMaxRedirects ? libcurl().easy_perform(curl) : CURLE_TOO_MANY_REDIRECTS);
    char* target = nullptr;
    libcurl().easy_getinfo(curl, CURLINFO_REDIRECT_URL, &target);
    const std::string next = target != nullptr ? target : "";
    if (!next.starts_with(origin_of(url)) || !header("X-Linked-Size").empty()) break;
    libcurl().easy_setopt(curl, CURLOPT_URL, next.c_str());
  }

  const bool stored_elsewhere = status() / 100 == 3;
  RemoteFile file{.status = stored_elsewhere ? 200 : status(),
                  .commit = header("X-Repo-Commit"),
                  .etag = header("X-Linked-Etag")};
  if (file.etag.empty()) file.etag = header("ETag");
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  file.size = leading_number(header("X-Linked-Size"),
                             stored_elsewhere ? -1 : leading_number(header("Content-Length"), -1));
  return file;
}

void HubClient::get(const std::string& url, int64_t first,
                    const std::function<void(int64_t, std::string_view)>& take) {
  int64_t received = 0;
  const auto sends_file = [this] { return status() == 200 || status() == 206; };
  BodyReceiver receiver{[&](std::string_view bytes) {
    if (!sends_file()) return;
    take((status() == 206 ? first : 0) + received, bytes);
    received += std::ssize(bytes);
  }};
  CURL* curl = curl_.get();
  prepare(url, settings_.download_timeout);
  libcurl().easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  libcurl().easy_setopt(curl, CURLOPT_MAXREDIRS, kMaxRedirects);
  libcurl().easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  libcurl().easy_setopt(curl, CURLOPT_WRITEFUNCTION, BodyReceiver::receive);
  libcurl().easy_setopt(curl, CURLOPT_WRITEDATA, &receiver);
  if (first > 0) libcurl().easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-", first).c_str());
  const CURLcode code = libcurl().easy_perform(curl);
  if (receiver.failure) std::rethrow_exception(receiver.failure);
  throw_if_transient(url, code);
  if (!sends_file()) fail(ErrorKind::kPeer, "{} answered HTTP {}", url, status());
}

}  // namespace lockstep
