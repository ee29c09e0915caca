#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "tpkit/io/companions.hpp"

// The overwrite rule for all writers. An existing model, adapter, snapshot or training log ("work")
// is replaced only by the run that resumes it, or when the user asks to overwrite it. A plain
// result, such as logits, is simply written again.

namespace tpkit {
namespace detail {

/// The kind of work that a file's `name` implies, such as "a snapshot". Empty for other names.
inline std::string_view work_named(const std::string& name) {
  if (name == snapshot_file) return "a snapshot";
  if (name == peft_config_file || name.starts_with("adapter_model.") ||
      name == diffusers_adapter_file)
    return "an adapter";
  const auto stem_is = [&](std::string_view stem) {
    const std::string_view rest = std::string_view(name).substr(std::min(stem.size(), name.size()));
    const bool shard = rest.starts_with("-0") && rest.find("-of-") != std::string_view::npos;
    return name.starts_with(stem) &&
           std::ranges::any_of(
               std::array{".safetensors", ".safetensors.index.json", ".bin", ".bin.index.json"},
               [&](const char* ending) { return shard ? rest.ends_with(ending) : rest == ending; });
  };
  if (stem_is("model") || stem_is("pytorch_model") || stem_is("diffusion_pytorch_model"))
    return "a model";
  return name == config_file || name == pipeline_file || name == "hf_quant_config.json"
             ? "a model's config"
             : "";
}

inline bool is_companion(const Path& file) {
  return std::ranges::count(companion_names, file.filename().native()) > 0 ||
         file.parent_path().filename() == companion_names.back();
}

/// Whether `line` is one of a `TrainingLog`.
inline bool is_log_line(const Json& line) {
  return line.contains("step") && line["step"].is_number();
}

/// The kind of work that a file's content shows. Empty for a plain result or an unknown file.
inline std::string_view work_inside(const Path& path) {
  const MappedFile file(path);
  const std::string_view bytes = file.bytes;
  if (bytes.starts_with("GGUF") || bytes.starts_with("PK\3\4")) return "a model";
  const std::string_view start = bytes.substr(0, 4096);
  if (is_log_line(try_parse_json(start.substr(0, start.find('\n'))))) return "a training log";
  try {
    const WholeSafetensors all = parse_safetensors(bytes, path.native(), &file);
    if (all.metadata.contains(snapshot_key)) return "a snapshot";

    // Among plain results, only gradients have dotted names as weights do.
    const bool has_weights = std::ranges::any_of(all.tensors, [](const auto& named) {
      return named.first.find('.') != std::string::npos && !named.first.starts_with("grad.");
    });
    if (!has_weights && !all.metadata.contains(version_key)) return "";
    return looks_like_adapter(all.tensors) ? "an adapter" : "a model";
  } catch (const FileError&) {
    return work_named(path.filename());
  }
}

/// The kind of work that overwriting `path` would lose. Empty for a plain result or no file.
inline std::string_view work_at(const Path& path) {
  if (std::error_code missing; !is_regular_file(path, missing)) return "";
  const Path target = link_target(path);
  return is_companion(path) || is_companion(target) ? "a tokenizer's or a model's file"
                                                    : work_inside(path);
}

[[noreturn]] inline void refuse_to_replace(const Path& path, std::string_view work) {
  fail_in(
      path.native(), "it is ", work, ", which would be lost; choose another place",
      work == "a snapshot" || work == "a training log" ? ", go on with its run by --resume" : "",
      ", or pass --overwrite");
}

/// Whether `path` exists. False for a dangling link, which can be written through without loss.
inline bool leads_somewhere(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

/// The files that make `folder` a model, an adapter or a run: snapshot, then weights, then JSON.
inline std::vector<Path> work_in(const Path& folder) {
  std::vector<Path> files;
  if (!is_folder(folder / ".")) return files;
  for (const std::string& name : names_in(folder)) {
    if (!work_named(name).empty() && leads_somewhere(folder / name)) files.push_back(folder / name);
  }
  std::ranges::sort(files, {}, [](const Path& file) {
    return std::pair(file.filename() == snapshot_file ? 0
                     : file.extension() == ".json"    ? 2
                                                      : 1,
                     file);
  });
  return files;
}

/// The model files in `folder` with non-standard names. They are never removed, but may depend on
/// the folder's config.
inline std::vector<Path> other_models_in(const Path& folder) {
  std::vector<Path> files;
  if (!is_folder(folder / ".")) return files;
  for (const std::string& name : names_in(folder)) {
    if (name.ends_with(".safetensors") && work_named(name).empty() &&
        work_at(folder / name) == "a model")
      files.push_back(folder / name);
  }
  return files;
}

/// Writes follow links, and permission to overwrite a folder does not extend to another model's.
inline void refuse_link_to_other_model(const Path& file) {
  const Path home = link_target(file).parent_path();
  if (same_place(home / ".", file.parent_path() / ".")) return;
  if (!is_present(home / config_file) && home.filename() != "blobs") return;
  fail_in(file.native(), "it is a link into ", home.native(),
          ", whose model would be lost; remove the link, or choose another place");
}

/// What a job means to write into a folder, to make it a model or an adapter.
struct FolderContent {
  std::vector<Path> large{};  ///< The names of the files that the job writes itself.
  SmallFiles small{};         ///< Its config and companions, which `finish_folder` writes.

  bool has(const Path& name) const {
    return std::ranges::count(large, name) > 0 || small.contains(name);
  }
  bool is_there(const Path& folder, const Path& name) const {
    std::error_code missing;
    return small.contains(name) && is_regular_file(folder / name, missing) &&
           MappedFile(folder / name).bytes == small.at(name);
  }
};

/// Which existing files may be replaced.
enum class Replace : std::uint8_t {
  nothing,
  own_files,  ///< The files of the same names, which an earlier save of the same run wrote.
  everything,
};

/// Throws a FileError if putting `content` into `folder` would lose one of the `inputs`, or work
/// that may not be replaced. Returns the old model's leftover files, which must be removed;
/// `spared` is never among them. Changes nothing.
inline std::vector<Path> claim_folder(const Path& folder, const FolderContent& content,
                                      const std::vector<Path>& inputs, Replace replace,
                                      const Path& spared = {}) {
  std::vector<Path> lost = work_in(folder);
  std::erase(lost, spared);
  const bool has_weights =
      std::ranges::any_of(
          lost,
          [](const Path& file) { return work_named(file.filename()) != "a model's config"; }) ||
      (!lost.empty() && !other_models_in(folder).empty());
  // The old model's tokenizer is removed too, if the new model brings its own.
  const bool brings_tokenizer = std::ranges::any_of(content.small, [](const auto& file) {
    return is_companion(file.first) && file.first != generation_config_file;
  });
  const bool replaces_model = has_weights && replace == Replace::everything;
  for (const char* name : companion_names) {
    if (!leads_somewhere(folder / name)) continue;
    for (const Path& file : files_at(folder / name)) {
      const bool of_old_model = brings_tokenizer || file.filename() == generation_config_file;
      if ((replaces_model && of_old_model) || content.has(file.lexically_relative(folder)))
        lost.push_back(file);
    }
  }
  std::erase_if(lost, [&](const Path& file) {
    return content.is_there(folder, file.lexically_relative(folder));
  });
  for (const Path& file : lost) refuse_to_overwrite(file, inputs);
  // A config of this same model, with no weights beside it, may be replaced.
  std::erase_if(lost, [&](const Path& file) {
    return !has_weights && file.filename() == config_file && content.small.contains(config_file) &&
           same_model(Config::read(file), Config::parse(content.small.at(config_file), ""));
  });

  std::vector<Path> stale;
  for (const Path& file : lost) {
    const bool rewritten = content.has(file.lexically_relative(folder));
    if (replace == Replace::nothing || (replace == Replace::own_files && !rewritten))
      refuse_to_replace(file, is_companion(file) ? work_at(file) : work_named(file.filename()));
    if (!rewritten) stale.push_back(file);
    if (rewritten && replace == Replace::everything) refuse_link_to_other_model(file);
  }
  return stale;
}

/// Once the large files are in place: writes the small ones, and removes the `stale` ones.
inline void finish_folder(const Path& folder, const FolderContent& content,
                          const std::vector<Path>& stale) {
  for (const auto& [name, bytes] : content.small) {
    if (content.is_there(folder, name)) continue;
    create_folder((folder / name).parent_path());
    write_file(folder / name, bytes);
  }
  for (const Path& file : stale) {
    if (std::remove(file.c_str()) != 0 && errno != ENOENT) fail_with_errno(file, "remove it");
  }
}

}  // namespace detail

/// Call it before computing a result that will be written to the single file `path`. Throws a
/// FileError if that would replace a model, an adapter, a snapshot, a tokenizer or a training log,
/// unless `overwrite` is set; or if the new file's name would make it part of the model in its
/// folder.
inline void require_replaceable(const Path& path, bool overwrite = false) {
  if (const std::string_view work = detail::work_at(path); !work.empty() && !overwrite)
    detail::refuse_to_replace(path, work);
  if (detail::leads_somewhere(path)) return;
  if (detail::work_named(path.filename()).empty() && !detail::is_companion(path)) return;
  std::vector<Path> work = detail::work_in(path.parent_path());
  if (work.empty() && detail::speaks_for_folder(path))
    work = detail::other_models_in(path.parent_path());
  if (!work.empty()) {
    detail::fail_in(path.native(), "under that name it would hide or spoil the model that ",
                    work[0].filename().native(), " belongs to; choose another name");
  }
}

}  // namespace tpkit
