#include "api/access.h"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <algorithm>
#include <string_view>

#include "base/crypto.h"
#include "base/strings.h"

namespace lockstep {
namespace {

// "example.org:8000", of that or of "http://Example.org:8000/".
std::string authority_of(std::string_view url) {
  if (const size_t scheme = url.find("://"); scheme != std::string_view::npos) {
    url.remove_prefix(scheme + 3);
  }
  return lower_case(url.substr(0, url.find('/')));
}

bool is_listed(const std::string& origin, const ServerOptions& options) {
  return !origin.empty() && std::ranges::any_of(options.allowed_origins, [&](std::string_view one) {
    if (one.ends_with('/')) one.remove_suffix(1);
    return one == "*" || lower_case(one) == lower_case(origin);
  });
}

// DNS rebinding: the owner of a public name can point it at this server, and a page under that name
// then counts as the server's own. That cannot be done with an address or a local name, nor over
// HTTPS, which a proxy in front of us would have to speak; and such a page has no API key.
bool may_be_rebound(std::string_view url, const ServerOptions& options) {
  const std::string authority = authority_of(url);
  const std::string name = authority.substr(0, authority.find(':'));
  in_addr address{};
  const auto is_same = [&](const std::string& one) {
    return one == "*" || authority_of(one) == authority;
  };
  return options.api_key.empty() && !url.starts_with("https://") &&
         name.find('.') != std::string::npos && !name.starts_with('[') &&
         inet_pton(AF_INET, name.c_str(), &address) != 1 && !name.ends_with(".localhost") &&
         std::ranges::none_of(options.allowed_origins, is_same);
}

// A browser sends Origin with every POST, and with a GET whose answer a page of another origin
// wants to read. It sends Sec-Fetch-Site only to HTTPS and to localhost. No page can forge either.
bool is_from_foreign_page(const HttpRequest& head, AccessLevel level,
                          const ServerOptions& options) {
  const bool own_site = head.fetch_site == "same-origin" || head.fetch_site == "none";
  if (!head.origin.empty()) {
    const bool same_origin =
        head.fetch_site.empty() ? authority_of(head.origin) == lower_case(head.host) : own_site;
    return !same_origin || may_be_rebound(head.origin, options);
  }
  const bool is_get = head.method == "GET";
  if (!head.fetch_site.empty()) return !own_site && (!is_get || level == AccessLevel::kAdmin);
  if (!is_get || !head.has_browser_agent) return false;
  // An <img> is enough for GET /flush_cache, but cannot send a key.
  if (level == AccessLevel::kAdmin)
    return head.authorization.empty() || may_be_rebound(head.host, options);
  return level == AccessLevel::kClient && head.over_loopback && may_be_rebound(head.host, options);
}

bool bears_key(std::string_view authorization, const std::string& key) {
  constexpr std::string_view kScheme = "bearer ";
  return lower_case(authorization.substr(0, kScheme.size())) == kScheme &&
         same_secret(authorization.substr(kScheme.size()), key);
}

std::optional<HttpResponse> check_key(const HttpRequest& head, AccessLevel level,
                                      const ServerOptions& options) {
  const auto is_borne = [&](const std::string& key) {
    return bears_key(head.authorization, key) ||
           (!head.api_key.empty() && same_secret(head.api_key, key));
  };
  const bool needs_admin_key = level == AccessLevel::kAdmin && !options.admin_api_key.empty();
  const bool passes = needs_admin_key ? is_borne(options.admin_api_key)
                                      : level == AccessLevel::kPublic || options.api_key.empty() ||
                                            is_borne(options.api_key) ||
                                            std::ranges::any_of(options.other_api_keys, is_borne);
  if (passes) return std::nullopt;
  return error_response(
      401, fmt::format(
               "the {}API key is missing or wrong: send the header \"Authorization: Bearer <key>\" "
               "or \"X-Api-Key: <key>\"",
               needs_admin_key ? "admin " : ""));
}

HttpResponse answer_preflight(const HttpRequest& head) {
  std::string headers =
      "Access-Control-Allow-Methods: GET, POST, PUT\r\nAccess-Control-Max-Age: 600";
  // The HTTP parser lets no line break into a header's value.
  if (!head.preflight_headers.empty()) {
    headers += "\r\nAccess-Control-Allow-Headers: " + head.preflight_headers;
  }
  return {.header = headers};
}

}  // namespace

std::optional<HttpResponse> check_access(const HttpRequest& head, AccessLevel level,
                                         const ServerOptions& options) {
  if (is_listed(head.origin, options)) {
    if (head.method == "OPTIONS") return answer_preflight(head);
  } else if (is_from_foreign_page(head, level, options)) {
    return error_response(
        403,
        fmt::format("this request comes from a web page{}{:.200} that may not call the server: "
                    "if it should, name its origin in --allowed-origins",
                    head.origin.empty() ? "" : " at ", head.origin));
  }
  return check_key(head, level, options);
}

std::string cors_headers(const HttpRequest& head, const ServerOptions& options) {
  if (!is_listed(head.origin, options)) return "";
  return fmt::format("Access-Control-Allow-Origin: {}\r\nVary: Origin\r\n", head.origin);
}

}  // namespace lockstep
