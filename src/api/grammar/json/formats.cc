#include "api/grammar/json/formats.h"

#include <functional>
#include <map>

namespace lockstep::grammar {
namespace {

using FormatPatterns = std::map<std::string, std::string, std::less<>>;

std::string any_in(const std::string& characters) {  // Or percent-encoded.
  return "([" + characters + "]|%[0-9A-Fa-f]{2})";
}

// RFC 3339, less the year 0 and leap seconds, which Python's datetime cannot hold.
void add_times(FormatPatterns& patterns) {
  const std::string by_four = "(0[48]|[2468][048]|[13579][26])";
  const std::string day =
      "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
  const std::string date =
      "(?!0000)([0-9]{4}-" + day + "|([0-9]{2}" + by_four + "|" + by_four + "00)-02-29)";
  const std::string minute = "([01][0-9]|2[0-3]):[0-5][0-9]";
  const std::string time = minute + R"(:[0-5][0-9](\.[0-9]+)?(Z|[-+])" + minute + ")";
  patterns["date"] = date;
  patterns["time"] = time;
  patterns["date-time"] = date + "T" + time;
  const std::string clock = "T(?=.)([0-9]+H)?([0-9]+M)?([0-9]+S)?";
  patterns["duration"] = "P([0-9]+W|(?=.)([0-9]+Y)?([0-9]+M)?([0-9]+D)?(" + clock + ")?)";
}

// RFC 3986: eight groups, or fewer around one "::". An IPv4 address may stand for the last two.
std::string ipv6_pattern(const std::string& ipv4) {
  const std::string group = "[0-9A-Fa-f]{1,4}";
  const auto up_to = [&](int count) {
    return count == 0 ? ""
                      : "(" + group + "(:" + group + "){0," + std::to_string(count - 1) + "})?";
  };
  const auto last = [&](int count) {
    return "(" + group + ":){" + std::to_string(count - 2) + "}(" + group + ":" + group + "|" +
           ipv4 + ")";
  };
  std::string pattern = last(8) + "|" + up_to(7) + "::|" + up_to(6) + "::" + group;
  for (int after = 2; after <= 7; ++after) pattern += "|" + up_to(7 - after) + "::" + last(after);
  return "(" + pattern + ")";
}

void add_addresses(FormatPatterns& patterns) {
  const std::string octet = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
  const std::string ipv4 = patterns["ipv4"] = octet + R"((\.)" + octet + "){3}";
  patterns["ipv6"] = ipv6_pattern(ipv4);
  const std::string label = "[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?";
  patterns["hostname"] = label + R"((\.)" + label + ")*";
  const std::string word = "[-A-Za-z0-9!#$%&'*+/=?^_`{|}~]+";
  patterns["email"] = word + R"((\.)" + word + ")*@" + patterns["hostname"];
}

// RFC 3986 and RFC 6570.
void add_uris(FormatPatterns& patterns) {
  const std::string safe = "-A-Za-z0-9._~!$&'()*+,;=";
  const std::string authority = "(" + any_in(safe + ":") + R"(*@)?(\[)" + patterns["ipv6"] +
                                R"(\]|)" + any_in(safe) + "*)(:[0-9]*)?";
  const std::string path = any_in(safe + ":@/") + "*";
  const std::string place = "(//" + authority + "(/" + path + ")?|(?!//)" + path + ")";
  const std::string extras = any_in(safe + ":@/?") + "*";
  const std::string ending = R"((\?)" + extras + ")?(#" + extras + ")?";
  const std::string scheme = "[A-Za-z][-+.A-Za-z0-9]*:";
  patterns["uri"] = scheme + place + ending;
  patterns["uri-reference"] = "(" + scheme + "|(?![^/?#]*:))" + place + ending;

  const std::string letter = any_in("A-Za-z0-9_");
  const std::string variable = letter + R"((\.?)" + letter + R"()*(:[1-9][0-9]{0,3}|\*)?)";
  patterns["uri-template"] = "(" + any_in(R"(!#$&(-;=?-\[\]_a-z~)") + R"(|\{[+#./;?&=,!@|]?)" +
                             variable + "(," + variable + R"()*\})*)";
}

FormatPatterns list_formats() {
  FormatPatterns patterns;
  add_times(patterns);
  add_addresses(patterns);
  add_uris(patterns);
  patterns["uuid"] = "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}";
  patterns["json-pointer"] = "(/([^/~]|~[01])*)*";
  patterns["relative-json-pointer"] = "(0|[1-9][0-9]*)(#|" + patterns["json-pointer"] + ")";
  return patterns;
}

}  // namespace

std::optional<std::string> pattern_of_format(std::string_view format) {
  static const FormatPatterns patterns = list_formats();
  const auto found = patterns.find(format);
  return found == patterns.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace lockstep::grammar
