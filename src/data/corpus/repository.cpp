#include "data/corpus/repository.h"

#include <git2.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <memory>
#include <set>
#include <sstream>

#include "base/files.h"
#include "data/libgit.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

constexpr size_t npos = std::string::npos;

struct Wording {
  std::string_view name;
  std::string_view phrase;
  std::string_view unless;  ///< a longer licence that holds the same phrase
};

constexpr Wording kWordings[] = {
    {"Apache-2.0", "apache license version 2 0"},
    {"MIT", "permission is hereby granted free of charge to any person obtaining a copy of this software"},
    {"BSD-3-Clause", "may be used to endorse or promote products"},
    {"BSD-2-Clause", "redistributions in binary form must reproduce", "may be used to endorse or promote products"},
    {"AGPL-3.0", "gnu affero general public license version 3"},
    {"LGPL-3.0", "gnu lesser general public license version 3"},
    {"LGPL-2.1", "gnu lesser general public license version 2 1"},
    {"GPL-3.0", "gnu general public license version 3"},
    {"GPL-2.0", "gnu general public license version 2"},
    {"MPL-2.0", "mozilla public license version 2 0"},
    {"ISC", "distribute this software for any purpose with or without fee is hereby granted"},
    {"Unlicense", "free and unencumbered software released into the public domain"},
    {"CC0-1.0", "cc0 1 0 universal"},
    {"CC-BY-NC-4.0", "attribution noncommercial 4 0"},
    {"CC-BY-4.0", "attribution 4 0 international"},
};

/// In lower case, with one space for all between words.
std::string plain_words(const std::string& text) {
  std::string words;
  for (const unsigned char c : text) {
    if (std::isalnum(c) != 0 || !words.ends_with(' ')) words += std::isalnum(c) != 0 ? std::tolower(c) : ' ';
  }
  return words;
}

std::string text_if_any(const fs::path& path) {
  std::error_code missing;
  return fs::is_regular_file(path, missing) ? read_file(path) : "";
}

std::set<fs::path> entries_of(const fs::path& folder) {
  std::error_code missing;
  return {fs::directory_iterator(folder, missing), fs::directory_iterator()};
}

/// What follows `key` on the first line that starts with it, after any indent.
std::string value_after(const std::string& text, std::string_view key) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines >> std::ws, line);) {
    if (line.starts_with(key)) return line.substr(key.size(), line.find_last_not_of(" \r") + 1 - key.size());
  }
  return "";
}

/// A licence's file in wording that is not known counts as "other".
std::vector<std::string> licences_of(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::path& file : entries_of(folder)) {
    const std::string name = plain_words(file.filename());
    if (!name.starts_with("licen") && !name.starts_with("copying")) continue;
    std::error_code missing;
    std::string text = text_if_any(file);
    for (const fs::path& inner : fs::is_directory(file, missing) ? entries_of(file) : std::set<fs::path>{}) {
      text += text_if_any(inner);
    }
    const std::vector<std::string> found = licences_in(text);
    names.insert(found.begin(), found.end());
    if (found.empty()) names.insert("other");
  }
  return {names.begin(), names.end()};
}

/// As a web address, and without the user and token that a remote may hold.
std::string public_link(std::string url) {
  if (url.starts_with("git@") && url.find(':') != npos) url = "https://" + url.replace(url.find(':'), 1, "/");
  const size_t host = url.find("://");
  if (host == npos) return "";
  const size_t sign = url.rfind('@');
  url = "https://" + url.substr(sign == npos ? host + 3 : sign + 1);
  url = url.substr(0, url.find_first_of("?#"));
  return url.ends_with(".git") ? url.substr(0, url.size() - 4) : url;
}

/// The address of the first remote, as the repository's own settings spell it.
std::string remote_in(const fs::path& settings) {
  git_config* config = nullptr;
  if (git_config_open_ondisk(&config, settings.c_str()) != 0) return "";
  const std::unique_ptr<git_config, decltype(&git_config_free)> owner(config, git_config_free);
  std::string url;
  const auto take = [](const git_config_entry* entry, void* first) {
    if (entry->value != nullptr) *static_cast<std::string*>(first) = entry->value;
    return 1;
  };
  git_config_foreach_match(config, R"(^remote\..*\.url$)", take, &url);
  return url;
}

/// A repository that libgit2 cannot open has no known commit, but its settings may still name its remote.
void read_git(const fs::path& folder, Origin& origin) {
  start_libgit();
  git_repository* repository = nullptr;
  const bool is_open = git_repository_open(&repository, folder.c_str()) == 0;
  const std::unique_ptr<git_repository, decltype(&git_repository_free)> owner(repository, git_repository_free);
  origin.link = public_link(remote_in((is_open ? git_repository_commondir(repository) : folder / ".git") / "config"));
  if (git_oid head; is_open && git_reference_name_to_id(&head, repository, "HEAD") == 0) {
    origin.commit = git_oid_tostr_s(&head);
  }
}

/// Finds the package's metadata beside `folder`, by the files that it lists.
bool read_package(const fs::path& folder, Origin& origin) {
  for (const fs::path& info : entries_of(folder.parent_path())) {
    if (info.extension() != ".dist-info") continue;
    if (("\n" + text_if_any(info / "RECORD")).find("\n" + folder.filename().string() + "/") == npos) continue;
    const std::string metadata = text_if_any(info / "METADATA");
    origin.repository = value_after(metadata, "Name: ");
    origin.link = public_link(value_after(metadata, "Home-page: "));
    origin.licences = licences_of(info);
    const std::string stated = value_after(metadata, "License-Expression: ");
    const std::string worded = value_after(metadata, "License: ");
    if (!stated.empty()) origin.licences = {stated};
    if (origin.licences.empty() && !worded.empty()) origin.licences = {worded};
    return true;
  }
  return false;
}

}  // namespace

std::vector<std::string> licences_in(const std::string& text) {
  const std::string words = plain_words(text);
  std::vector<std::string> names;
  for (const Wording& wording : kWordings) {
    if (words.find(wording.phrase) == npos || (!wording.unless.empty() && words.find(wording.unless) != npos)) continue;
    names.emplace_back(wording.name);
  }
  return names;
}

Origin origin_of_folder(const std::string& folder) {
  const Origin alone{.repository = fs::path(folder).filename(), .licences = licences_of(folder)};
  Origin origin = alone;
  std::error_code missing;
  for (fs::path place = folder; place.has_relative_path(); place = place.parent_path()) {
    if (read_package(place, origin)) return origin;
    // The repository that holds an environment does not own its packages.
    if (place.filename() == "site-packages") break;
    if (origin.licences.empty()) origin.licences = licences_of(place);
    if (!fs::exists(place / ".git", missing)) continue;
    read_git(place, origin);
    const size_t path = origin.link.find('/', std::string_view("https://").size());
    origin.repository = path == npos ? place.filename().string() : origin.link.substr(path + 1);
    return origin;
  }
  return alone;
}

}  // namespace kw
