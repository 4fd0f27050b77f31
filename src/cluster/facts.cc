#include "cluster/facts.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/crypto.h"
#include "base/file.h"
#include "model/safetensors.h"

namespace lockstep {
namespace {

constexpr int64_t kMostSampledBytes = int64_t{64} << 20;
constexpr int64_t kMostSampledTensors = 4096;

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

std::string hex_digest(std::string_view bytes) {
  return fmt::format("{:016x}", hash_bytes(bytes));
}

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

std::vector<NamedSetting> weight_facts(const std::string& folder) {
  const std::vector<WeightFileContents> files = list_weight_files(folder);
  int64_t tensors = 0;
  int64_t bytes = 0;
  for (const WeightFileContents& file : files) {
    tensors += std::ssize(file.tensors);
    for (const StoredTensor& tensor : file.tensors) bytes += tensor.bytes;
  }
  const int64_t stride = ceil_div(tensors, kMostSampledTensors);
  const int64_t share =
      bytes <= kMostSampledBytes ? bytes : kMostSampledBytes / ceil_div(tensors, stride);

  std::vector<NamedSetting> facts;
  std::string sample;
  for (const WeightFileContents& file : files) {
    const WeightFile source(folder + "/" + file.name);
    NamedSetting& fact = facts.emplace_back(NamedSetting{"the digest of " + file.name});
    for (size_t i = 0; i < file.tensors.size(); i += stride) {
      const StoredTensor& tensor = file.tensors[i];
      // The end, since that is what an interrupted copy lacks.
      sample.resize(std::min(share, tensor.bytes));
      source.read(tensor.offset + tensor.bytes - std::ssize(sample), std::ssize(sample),
                  sample.data());
      fact.parts.push_back(hash_bytes(sample) ^ hash_bytes(tensor.name));
      fact.part_names.push_back(tensor.name);
    }
    fact.value = hex_digest(wire::encode(fact.parts));
  }
  return facts;
}

CellIdentity identity_of(const CellSpec& cell, const std::string& folder) {
  constexpr std::array kQuantizations = {"none", "int8", "int4"};
  const Layout& layout = cell.layout;
  const ModelFacts model = Model(cell.model).facts();
  return {
      .role = layout.role,
      .model = {{"the model's family", model.family},
                {"the number of layers", std::to_string(model.layers)},
                {"the digest of config.json, with its overrides", hex_digest(cell.model.config)},
                {"the digest of the weights", cell.dummy_weights
                                                  ? "none (--load-format dummy)"
                                                  : hex_digest(wire::encode(weight_facts(folder)))},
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
