#include "router/address.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include "base/error.h"

namespace lockstep::router {

Endpoint parse_url(std::string_view url, std::string_view source) {
  constexpr std::string_view kScheme = "http://";
  std::string_view rest = url.starts_with(kScheme) ? url.substr(kScheme.size()) : url;
  while (rest.ends_with('/')) rest.remove_suffix(1);
  const size_t colon = std::min(rest.rfind(':'), rest.size());
  std::string_view host = rest.substr(0, colon);
  const std::string_view port = rest.substr(std::min(colon + 1, rest.size()));
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  const std::string_view marks = bracketed ? ".:-_%" : ".-_";
  const auto fits = [&](unsigned char c) {
    return std::isalnum(c) != 0 || marks.find(c) != std::string_view::npos;
  };
  Endpoint endpoint{.host = std::string(host)};
  const auto [end, error] = std::from_chars(port.begin(), port.end(), endpoint.port);
  if (host.empty() || !std::ranges::all_of(host, fits) || error != std::errc() ||
      end != port.end()) {
    fail_input("{} is '{}': write http://HOST:PORT, or http://[ADDRESS]:PORT, with no path{}",
               source, url, url.starts_with("https:") ? "; a link cannot use TLS" : "");
  }
  return endpoint;
}

Endpoint parse_cell_url(std::string_view url, std::string_view source) {
  Endpoint endpoint = parse_url(url, source);
  if (endpoint.port == 0) fail_input("{} is '{}': give the cell's port", source, url);
  return endpoint;
}

const char* name_of_role(CellRole role) {
  constexpr std::array kNames = {"worker", "prefill", "decode"};
  return kNames.at(static_cast<size_t>(role));
}

}  // namespace lockstep::router
