// API keys, and requests from web pages.
#include "api/server_fixture.h"

namespace lockstep::test {
namespace {

class AccessTest : public ServerTest {
 protected:
  // `line` is a method and a path; `headers` are separated by "|". A POST is a valid /tokenize.
  Client ask(std::string_view line, std::string headers) {
    for (size_t bar; (bar = headers.find('|')) != std::string::npos;)
      headers.replace(bar, 1, "\r\n");
    const std::string_view body = line.starts_with("POST") ? R"({"prompt": "a", "rid": "r"})" : "";
    Client client = connect();
    client.write(fmt::format("{} HTTP/1.1\r\n{}\r\nContent-Length: {}\r\n\r\n{}", line, headers,
                             body.size(), body));
    return client;
  }

  int status(std::string_view line, std::string headers) {
    return ask(line, std::move(headers)).read_status();
  }
};

TEST_F(AccessTest, OnlyProgramsAndTheServersOwnPageMayCall) {
  start();
  const std::string browser = "User-Agent: Mozilla/5.0|";
  const std::string local = browser + "Host: localhost:30000";
  const std::string rebound = browser + "Host: page.example:30000";
  const struct {
    const char* line;
    std::string headers;
    int status;
  } cases[] = {
      // Programs, also through a proxy that keeps the name.
      {"POST /tokenize", "Host: llm.example", 200},
      {"GET /flush_cache", "Host: llm.example", 200},
      {"POST /tokenize", rebound, 200},  // PowerShell's agent starts as a browser's does.
      // The status page: by address, by a local name, and behind HTTPS.
      {"POST /tokenize", local + "|Origin: http://localhost:30000|Sec-Fetch-Site: same-origin",
       200},
      {"POST /tokenize", browser + "Host: 10.0.0.5:80|Origin: http://10.0.0.5:80", 200},
      {"POST /tokenize", browser + "Host: [::ffff:10.0.0.5]|Origin: http://[::ffff:10.0.0.5]", 200},
      {"POST /tokenize", browser + "Host: GPU-A:80|Origin: http://gpu-a:80", 200},
      {"POST /tokenize", local + "|Origin: https://llm.example|Sec-Fetch-Site: same-origin", 200},
      {"GET /cluster", rebound + "|Sec-Fetch-Site: same-origin", 200},
      // A link on another site, and an address that was typed.
      {"GET /", local + "|Sec-Fetch-Site: cross-site", 200},
      {"GET /flush_cache", local + "|Sec-Fetch-Site: none", 200},
      // Other origins.
      {"POST /tokenize", local + "|Origin: https://page.example", 403},
      {"POST /tokenize", local + "|Origin: http://localhost:8888", 403},
      {"POST /tokenize", local + "|Origin: http://localhost:30000.page.example", 403},
      {"POST /tokenize", local + "|Origin: null", 403},
      {"POST /tokenize", local + "|Origin: https://page.example|Sec-Fetch-Site: cross-site", 403},
      {"OPTIONS /tokenize", local + "|Origin: https://page.example", 403},
      {"GET /flush_cache", local + "|Sec-Fetch-Site: cross-site", 403},
      {"GET /flush_cache", browser + "Host: 10.0.0.5", 403},
      // A public name that has been pointed at this machine.
      {"POST /tokenize", rebound + "|Origin: http://page.example:30000", 403},
      {"POST /tokenize", browser + "Host: 127.0.0.1.example|Origin: http://127.0.0.1.example", 403},
      {"GET /cluster", rebound + "|X-Forwarded-For: 10.0.0.5", 403},
      {"GET /flush_cache", rebound + "|Authorization: Bearer any", 403},
  };
  for (const auto& one : cases) {
    EXPECT_EQ(status(one.line, one.headers), one.status) << one.line << " " << one.headers;
  }
  EXPECT_EQ(engine_.flushes, 2);
}

TEST_F(AccessTest, AnAllowedOriginGetsCorsAndStillNeedsTheKey) {
  start({.api_key = "key", .allowed_origins = {"https://App.example/"}});
  const std::string origin = "Origin: https://app.example";
  constexpr std::string_view kAllowed = "Access-Control-Allow-Origin: https://app.example\r\n";
  Client preflight =
      ask("OPTIONS /generate", origin + "|Access-Control-Request-Headers: authorization");
  EXPECT_EQ(preflight.read_status(), 200);
  EXPECT_TRUE(holds(preflight.head(), kAllowed));
  EXPECT_TRUE(holds(preflight.head(), "Access-Control-Allow-Headers: authorization\r\n"));

  Client keyless = ask("POST /tokenize", origin);
  EXPECT_EQ(keyless.read_status(), 401);
  EXPECT_TRUE(holds(keyless.head(), kAllowed));
  EXPECT_EQ(status("POST /tokenize", origin + "|Authorization: Bearer key"), 200);

  Client other = ask("POST /tokenize", "Origin: https://app.example.org|Authorization: Bearer key");
  EXPECT_EQ(other.read_status(), 403);
  EXPECT_FALSE(holds(other.head(), "Access-Control"));
  // With a key, the status page works under any name.
  EXPECT_EQ(status("POST /tokenize",
                   "Host: a.example|Origin: http://a.example|Authorization: Bearer key"),
            200);
}

TEST_F(AccessTest, OnlyTheAdminKeyOpensWhatAffectsOtherClients) {
  start({.api_key = "client", .admin_api_key = "admin"});
  for (const char* line : {"GET /flush_cache", "POST /flush_cache", "POST /abort_request"}) {
    EXPECT_EQ(status(line, "Authorization: Bearer client"), 401) << line;
    EXPECT_EQ(status(line, "Authorization: bearer admin"), 200) << line;
  }
  EXPECT_EQ(engine_.flushes, 2);
  EXPECT_EQ(status("POST /tokenize", "Authorization: Bearer client"), 200);
  EXPECT_EQ(status("POST /tokenize", "Authorization: Bearer admin"), 401);
}

TEST_F(AccessTest, AnAdminKeyAloneLeavesTheOtherRoutesOpen) {
  start({.admin_api_key = "admin"});
  EXPECT_EQ(status("POST /flush_cache", "Authorization: Bearer "), 401);
  EXPECT_EQ(status("POST /tokenize", "Host: a"), 200);
}

}  // namespace
}  // namespace lockstep::test
