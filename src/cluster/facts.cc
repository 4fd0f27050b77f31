#include "cluster/facts.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/crypto.h"
#include "base/file.h"

namespace lockstep {
namespace {

std::string build_id_among(const unsigned char* notes, size_t bytes) {
  ElfW(Nhdr) note;
  for (size_t at = 0; at + sizeof(note) <= bytes;) {
    std::memcpy(&note, notes + at, sizeof(note));
    const size_t value = at + sizeof(note) + round_up(note.n_namesz, 4);
    at = value + round_up(note.n_descsz, 4);
    if (note.n_type != NT_GNU_BUILD_ID || at > bytes) continue;
    return to_hex({reinterpret_cast<const char*>(notes) + value, note.n_descsz});
  }
  return {};
}

// Null if no loaded library has it.
template <class Function>
Function* loaded(const char* symbol) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, symbol));
}

}  // namespace

std::string build_id() {
  std::string id;
  const auto search = [](dl_phdr_info* object, size_t, void* result) {
    auto& found = *static_cast<std::string*>(result);
    for (const ElfW(Phdr) & header : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      if (header.p_type != PT_NOTE || !found.empty()) continue;
      found =
          build_id_among(reinterpret_cast<const unsigned char*>(object->dlpi_addr + header.p_vaddr),
                         header.p_memsz);
    }
    return 1;  // The program itself comes first.
  };
  dl_iterate_phdr(search, &id);
  return id.empty() ? hex_digest(read_file("/proc/self/exe")) : id;
}

std::vector<NamedSetting> library_facts() {
  std::vector<NamedSetting> facts;
  if (auto* ucx = loaded<const char*()>("ucp_get_version_string")) {
    facts.push_back({"the version of UCX", ucx()});
  }
  int code = 0;
  if (auto* nccl = loaded<int(int*)>("ncclGetVersion"); nccl != nullptr && nccl(&code) == 0) {
    facts.push_back({"the version of NCCL",
                     fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)});
  }
  return facts;
}

NamedSetting file_fact(const std::string& folder, const std::string& name) {
  const std::string path = folder + "/" + name;
  return {"the digest of " + name, file_exists(path) ? hex_digest(read_file(path)) : ""};
}

CellIdentity identity_of(const CellSpec& cell) {
  constexpr std::array kQuantizations = {"none", "int8", "int4"};
  const Layout& layout = cell.layout;
  const ModelFacts model = Model(cell.model).facts();
  return {
      .role = layout.role,
      .model = {{"the model's family", model.family},
                {"the number of layers", std::to_string(model.layers)},
                {"the digest of config.json, with its overrides", hex_digest(cell.model.config)},
                {"the digest of the weights",
                 cell.dummy_weights ? "none (--load-format dummy)" : cell.weights.digest},
                {"--quantization", model.rounds_to_fp8 ? "fp8"
                                                       : kQuantizations.at(static_cast<size_t>(
                                                             layout.quantization))}},
      .cache = {
          {"--device", layout.device == Device::kCuda ? "cuda" : "cpu"},
          {"--kv-cache-dtype", std::string(name_of(layout.cache_dtype))},
          {"--enable-deterministic-inference", layout.deterministic() ? "on" : "off"},
          {"speculation with the MTP layer", layout.speculation.has_draft_layer() ? "on" : "off"},
          {"--page-size", std::to_string(layout.limits.page_size)}}};
}

std::optional<std::string> find_conflict(std::span<const NamedSetting> leaders,
                                         std::span<const NamedSetting> followers,
                                         std::string_view who) {
  const std::optional<SettingMismatch> found = find_difference(leaders, "node 0", followers, who);
  if (!found) return {};
  return fmt::format("the nodes disagree on {}: it is {}; make them the same", found->name,
                     found->values);
}

}  // namespace lockstep
