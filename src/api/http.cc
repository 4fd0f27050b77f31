#include "api/http.h"

#include <fmt/core.h>

#include <charconv>

#include <utility>

#include "api/json_writer.h"
#include "base/strings.h"

namespace lockstep {
namespace {

const char* error_type(ErrorFormat format, int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 429:
      return "rate_limit_error";
    default:
      if (status < 500) return "invalid_request_error";
      if (format != ErrorFormat::kAnthropic) return "server_error";
      return status == 503 ? "overloaded_error" : "api_error";
  }
}

}  // namespace

HttpResponse json_response(std::string json) {
  return {.content_type = "application/json", .body = std::move(json)};
}

ErrorFormat error_format_of(std::string_view path) {
  if (path.starts_with("/v1/messages")) return ErrorFormat::kAnthropic;
  return path.starts_with("/v1/responses") ? ErrorFormat::kOpenAi : ErrorFormat::kSglang;
}

std::string error_json(ErrorFormat format, int status, const HttpResponse::Failure& failure) {
  return json_object([&](JsonWriter& json) {
    const auto write_details = [&] {
      json.member("message", failure.message);
      json.member("type", error_type(format, status));
      if (format == ErrorFormat::kAnthropic) return;
      json.member("param", unless_empty(failure.param));
      // OpenAI's own codes are words.
      json.member("code", format == ErrorFormat::kSglang ? std::optional(status) : std::nullopt);
    };
    if (format == ErrorFormat::kAnthropic) json.member("type", "error");
    if (format == ErrorFormat::kSglang) {
      json.member("object", "error");
      write_details();
    }
    json.object("error", write_details);
  });
}

HttpResponse error_response(int status, std::string_view message, std::string_view param) {
  HttpResponse response = json_response("");
  response.status = status;
  response.failure = {std::string(message), std::string(param)};
  if (status == 401) response.header = "WWW-Authenticate: Bearer";
  if (status == 429) response.header = "Retry-After: 1";
  return response;
}

HttpResponse wrong_method_response(const HttpRequest& request, std::string_view allowed) {
  HttpResponse response = error_response(
      405, fmt::format("{} does not take {}: use {}", request.path, request.method, allowed));
  response.header = fmt::format("Allow: {}", allowed);
  return response;
}

std::vector<std::string> query_values(const HttpRequest& request, std::string_view name) {
  std::vector<std::string> values;
  const std::string start = std::string(name) + "=";
  for (const std::string_view pair : split_words(request.query, "&")) {
    if (pair.starts_with(start)) values.push_back(percent_decoded(pair.substr(start.size())));
  }
  return values;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const char* digits = text.data() + i + 1;
    const bool escaped = text[i] == '%' && i + 2 < text.size() &&
                         std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += escaped ? static_cast<char>(byte) : text[i];
    if (escaped) i += 2;
  }
  return decoded;
}

}  // namespace lockstep
