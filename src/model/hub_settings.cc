#include "model/hub_settings.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

#include "base/file.h"
#include "base/strings.h"

namespace lockstep {
namespace {

std::string first_set(std::initializer_list<const char*> variables,
                      const std::string& otherwise = "") {
  for (const char* variable : variables) {
    if (std::string value = environment(variable); !value.empty()) return value;
  }
  return otherwise;
}

std::string path_in(std::initializer_list<const char*> variables, const std::string& otherwise) {
  const std::string path = first_set(variables, otherwise);
  return path.starts_with("~/") ? environment("HOME") + path.substr(1) : path;
}

bool switched_on(std::initializer_list<const char*> variables) {
  const std::string value = lower_case(first_set(variables));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

std::chrono::seconds timeout_in(const char* variable) {
  const long seconds = std::strtol(environment(variable).c_str(), nullptr, 10);
  return std::chrono::seconds(seconds > 0 ? std::min(seconds, 600L) : 30);
}

std::string read_token(const std::string& home) {
  if (switched_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  std::string token = first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const std::string path = path_in({"HF_TOKEN_PATH"}, home + "/token");
  if (token.empty() && access(path.c_str(), R_OK) == 0) token = read_file(path);
  std::erase_if(token, [](unsigned char letter) { return letter <= ' '; });
  return token;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const std::string home =
      path_in({"HF_HOME"}, first_set({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface");
  std::string endpoint = first_set({"HF_ENDPOINT"}, "https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return {.endpoint = endpoint,
          .token = read_token(home),
          .cache = path_in({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home + "/hub"),
          .certificates = first_set({"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}),
          .offline = switched_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
          .describe_timeout = timeout_in("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout = timeout_in("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace lockstep
