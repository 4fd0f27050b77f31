#include "model/hub_client.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>

#include "base/error.h"
#include "base/file.h"
#include "model/hub_cache.h"

namespace lockstep {
namespace {

constexpr long kMaxRedirects = 10;
constexpr long kConnectSeconds = 10;

int64_t parse_count(std::string_view text, int64_t fallback) {
  std::from_chars(text.data(), text.data() + text.size(), fallback);
  return fallback;
}

long seconds_in(const char* variable) {
  return std::clamp<long>(parse_count(environment(variable), 30), 1, 600);
}

std::string read_token() {
  std::string token = first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) {
    std::string path = environment("HF_TOKEN_PATH");
    if (path.empty()) path = hub_home() + "/token";
    if (access(path.c_str(), R_OK) == 0) token = read_file(path);
  }
  std::erase_if(token, [](unsigned char letter) { return letter <= ' '; });
  return token;
}

int status_of(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

struct Appender {
  CURL* curl;
  int fd;
  const std::function<void(int64_t)>& report;
  int64_t size = 0;
  bool started = false;
  int error = 0;  // The errno of a failed write.

  bool take(std::string_view bytes) {
    // A server that ignores the range sends the whole file again.
    if (!std::exchange(started, true) && status_of(curl) != 206) {
      size = 0;
      if (ftruncate(fd, 0) != 0) error = errno;
    }
    while (error == 0 && !bytes.empty()) {
      const ssize_t count = pwrite(fd, bytes.data(), bytes.size(), size);
      if (count >= 0) {
        size += count;
        bytes.remove_prefix(count);
      } else if (errno != EINTR) {
        error = errno;
      }
    }
    report(size);
    return error == 0;
  }

  static size_t receive(char* data, size_t /*unit*/, size_t bytes, void* self) {
    return static_cast<Appender*>(self)->take({data, bytes}) ? bytes : 0;
  }
};

}  // namespace

HubClient::HubClient()
    : endpoint_(environment("HF_ENDPOINT")),
      token_(read_token()),
      curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) fail(ErrorKind::kSystem, "libcurl could not start");
  while (endpoint_.ends_with('/')) endpoint_.pop_back();
  if (endpoint_.empty()) endpoint_ = "https://huggingface.co";
}

std::string HubClient::locate(const std::string& repo, const std::string& revision,
                              const std::string& file) {
  const auto escape = [&](const std::string& text) {
    const std::unique_ptr<char, void (*)(void*)> escaped(
        curl_easy_escape(curl_.get(), text.data(), static_cast<int>(text.size())), curl_free);
    return std::string(escaped.get());
  };
  std::string name = escape(file);
  for (size_t at = name.find("%2F"); at != std::string::npos; at = name.find("%2F", at)) {
    name.replace(at, 3, "/");
  }
  return fmt::format("/{}/resolve/{}/{}", repo, escape(revision), name);
}

void HubClient::prepare(const std::string& path, long patience_seconds) {
  CURL* curl = curl_.get();
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, (endpoint_ + path).c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "lockstep");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, patience_seconds);
  if (!token_.empty()) {
    // libcurl withholds this once a redirect changes the host, port or scheme.
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token_.c_str());
  }
  const std::string bundle = first_set({"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"});
  if (!bundle.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle.c_str());
}

void HubClient::fail_transfer(const std::string& path, int code) const {
  const std::string reason = code == CURLE_HTTP_RETURNED_ERROR
                                 ? fmt::format("HTTP {}", status_of(curl_.get()))
                                 : curl_easy_strerror(static_cast<CURLcode>(code));
  fail(ErrorKind::kPeer,
       "cannot fetch {}{}: {}; check the network and HF_ENDPOINT, then run again to resume",
       endpoint_, path, reason);
}

std::string HubClient::header(const char* name) const {
  curl_header* found = nullptr;
  return curl_easy_header(curl_.get(), name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK
             ? found->value
             : "";
}

RemoteFile HubClient::describe(const std::string& path) {
  CURL* curl = curl_.get();
  prepare(path, seconds_in("HF_HUB_ETAG_TIMEOUT"));
  curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
  // Only the hub knows the commit, so follow it to a renamed repository or its own cache, but not
  // to the storage of a large file.
  for (long hops = 0;; ++hops) {
    const CURLcode code = hops < kMaxRedirects ? curl_easy_perform(curl) : CURLE_TOO_MANY_REDIRECTS;
    if (code != CURLE_OK) fail_transfer(path, code);
    char* target = nullptr;
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &target);
    const std::string next = target != nullptr ? target : "";
    if (!next.starts_with(endpoint_ + "/") || !header("X-Linked-Size").empty()) break;
    curl_easy_setopt(curl, CURLOPT_URL, next.c_str());
  }

  const bool stored_elsewhere = status_of(curl) / 100 == 3;
  RemoteFile file{.status = stored_elsewhere ? 200 : status_of(curl),
                  .commit = header("X-Repo-Commit"),
                  .etag = header("X-Linked-Etag")};
  if (file.etag.empty()) file.etag = header("ETag");
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  file.size = parse_count(header("X-Linked-Size"),
                          stored_elsewhere ? -1 : parse_count(header("Content-Length"), -1));
  return file;
}

void HubClient::append(const std::string& path, int fd,
                       const std::function<void(int64_t)>& report) {
  CURL* curl = curl_.get();
  Appender appender{.curl = curl, .fd = fd, .report = report, .size = lseek(fd, 0, SEEK_END)};
  prepare(path, seconds_in("HF_HUB_DOWNLOAD_TIMEOUT"));
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, kMaxRedirects);
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Appender::receive);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &appender);
  if (appender.size > 0) {
    curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-", appender.size).c_str());
  }
  const CURLcode code = curl_easy_perform(curl);
  if (appender.error != 0) {
    errno = appender.error;
    fail_errno(fmt::format("cannot store {}{} in the cache (HF_HOME moves it)", endpoint_, path));
  }
  if (code != CURLE_OK) fail_transfer(path, code);
}

}  // namespace lockstep
