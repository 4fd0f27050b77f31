#include "api/http.h"

#include <charconv>

#include <utility>

#include "api/json_writer.h"

namespace lockstep {
namespace {

const char* error_type(int status) {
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
      return status < 500 ? "invalid_request_error" : "server_error";
  }
}

}  // namespace

HttpResponse json_response(std::string json) {
  return {.content_type = "application/json", .body = std::move(json)};
}

std::string error_json(int status, std::string_view message, std::string_view param) {
  return json_object([&](JsonWriter& json) {
    const auto write_details = [&] {
      json.member("message", message);
      json.member("type", error_type(status));
      json.member("param", unless_empty(param));
      json.member("code", status);
    };
    json.member("object", "error");
    write_details();
    json.object("error", write_details);
  });
}

HttpResponse error_response(int status, std::string_view message, std::string_view param) {
  HttpResponse response = json_response(error_json(status, message, param));
  response.status = status;
  if (status == 401) response.header = "WWW-Authenticate: Bearer";
  if (status == 429) response.header = "Retry-After: 1";
  return response;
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
