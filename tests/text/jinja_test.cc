#include <gtest/gtest.h>

#include "base/json.h"
#include "support/errors.h"
#include "text/jinja/template.h"
#include "text/support.h"

namespace lockstep {
namespace {

using test::fails_with;
using test::repeated;

const Json& expected() {
  static const Json kExpected = read_json_file("tests/text/data/templates.json");
  return kExpected;
}

std::string render(const std::string& source) {
  return jinja::Template(source, "t").render(expected()["variables"]);
}

void expect_checksums(const std::string& path, const Json& checksums) {
  const jinja::Template compiled(path.ends_with(".jinja")
                                     ? read_file(path)
                                     : read_json_file(path)["chat_template"].get<std::string>(),
                                 path);
  size_t index = 0;
  for (const Json& messages : expected()["conversations"]) {
    for (Json variables : expected()["settings"]) {
      variables["messages"] = messages;
      const Json& checksum = checksums.at(index++);
      if (checksum.is_null()) {
        EXPECT_THROW(compiled.render(variables), Error) << path << dump_json(variables);
      } else {
        const std::string text = compiled.render(variables);
        EXPECT_EQ(test::crc32(text), checksum.get<uint32_t>()) << path << '\n' << text;
      }
    }
  }
  EXPECT_EQ(index, checksums.size());
}

TEST(Jinja, RendersAsJinja2Does) {
  ASSERT_FALSE(expected()["cases"].empty());
  for (const auto& [source, output] : expected()["cases"].items()) {
    SCOPED_TRACE(source);
    const jinja::Template compiled(source, "t");
    if (output.is_null()) {
      EXPECT_THROW(compiled.render(expected()["variables"]), Error);
    } else {
      EXPECT_EQ(compiled.render(expected()["variables"]), output.get<std::string>());
    }
  }
}

TEST(Jinja, RendersPublishedTemplatesAsJinja2Does) {
  FOLDER_OR_SKIP(folder, "LOCKSTEP_MODEL_FILES");
  ASSERT_FALSE(expected()["published"].empty());
  for (const auto& [file, checksums] : expected()["published"].items()) {
    expect_checksums(fmt::format("{}/{}", folder, file), checksums);
  }
}

TEST(Jinja, RendersSmolLm2AsJinja2Does) {
  FOLDER_OR_SKIP(folder, "LOCKSTEP_SMALL_MODEL");
  expect_checksums(folder + "/tokenizer_config.json", expected()["smollm2"]);
}

TEST(Jinja, ReadsAnyLineEnding) {
  EXPECT_EQ(render("{% if true %}\r\na\rb\r\n{% endif %}c\r\n"), "a\nb\nc");
}

TEST(Jinja, RefusesWhatItLacksAtLoadEvenInDeadBranches) {
  const std::pair<std::string, std::string> cases[] = {
      {"{% include 'a' %}", "tag 'include'"},
      {"{% call m() %}{% endcall %}", "tag 'call'"},
      {"{{ x | wordwrap }}", "filter 'wordwrap'"},
      {"{{ x | map('urlize') }}", "filter 'urlize'"},
      {"{{ x is escaped }}", "test 'escaped'"},
      {"{{ x | selectattr('a', 'escaped') }}", "test 'escaped'"},
      {"{{ x.format(1) }}", "method 'format'"},
      {"{{ lipsum() }}", "function 'lipsum'"},
      {"{{ x | int(base=2) }}", "argument 'base'"},
      {"{{ x.find('a', 1) }}", "'find' with 2 arguments"},
      {"{{ '%s' % x }}", "'%'"},
      {"{{ x + x | safe }}", "'safe'"},
      {"{{ range(*x) }}", "unpacking"},
      {"{{ varargs }}", "varargs"},
      {"{% for a in x recursive %}{% endfor %}", "recursive"},
      {"{% for a in x %}{% macro m() %}{% endmacro %}{% endfor %}", "macro inside"},
      {"{% break %}", "outside a loop"},
  };
  for (const auto& [construct, named] : cases) {
    const std::string source = "{% if false %}\n" + construct + "{% endif %}";
    EXPECT_TRUE(fails_with([&] { jinja::Template(source, "t"); }, {"t, line 2: ", named}));
  }
}

TEST(Jinja, EveryPrefixOfATemplateRendersOrIsAnInputError) {
  size_t errors = 0;
  for (const auto& [source, output] : expected()["cases"].items()) {
    for (size_t size = 0; size < source.size(); ++size) {
      try {
        render(source.substr(0, size));
      } catch (const Error& error) {
        ASSERT_EQ(error.kind(), ErrorKind::kInput);
        ++errors;
      }
    }
  }
  EXPECT_GT(errors, 0);
}

TEST(Jinja, ErrorsNameTheCauseAndTheLine) {
  EXPECT_TRUE(fails_with([] { render("\n\n{{ raise_exception('roles must ' ~ 'alternate') }}"); },
                         {"t, line 3: roles must alternate"}));
  EXPECT_TRUE(fails_with([] { render("{{ 'a' + user.email }}"); }, {"'email' is undefined"}));
  EXPECT_TRUE(fails_with([] { render("{% if n %}"); }, {"'endif'"}));
  EXPECT_TRUE(fails_with([] { render("{% endfor %}"); }, {"'endfor' closes nothing"}));
  EXPECT_TRUE(fails_with([] { render("{{ 2 ** 64 }}"); }, {"64 bits"}));
}

TEST(Jinja, BoundsDepth) {
  const std::string sources[] = {
      "{{ " + repeated("(", 100'000) + " }}",
      "{{ " + repeated("not ", 100'000) + "n }}",
      "{{ n" + repeated(" | abs", 100'000) + " }}",
      repeated("{% if n %}", 100'000),
      "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
      "{% set a = [] %}{{ a.append(a) }}{{ a | tojson }}",
      "{% set s = namespace(a=[]) %}" + repeated("{% set s.a = [s.a] %}", 100'000) +
          "{{ s.a == s.a }}",
  };
  for (const std::string& source : sources) {
    EXPECT_TRUE(fails_with([&] { render(source); }, {"nests deeper"})) << source.substr(0, 40);
  }
}

TEST(Jinja, BoundsWorkAndOutput) {
  const std::string loop = "{% for i in range(99999) %}";
  EXPECT_TRUE(fails_with([&] { render(loop + loop + "{% endfor %}{% endfor %}"); }, {"work"}));
  EXPECT_TRUE(fails_with([&] { render("{{ [1] * 2 ** 60 }}"); }, {"work"}));
  EXPECT_TRUE(fails_with(
      [&] { render("{% set s = 'a' * 999999 %}" + loop + "{{ 'b' in s }}{% endfor %}"); },
      {"work"}));
  EXPECT_TRUE(fails_with([&] { render(loop + repeated("x", 1000) + "{% endfor %}"); }, {"longer"}));
}

}  // namespace
}  // namespace lockstep
