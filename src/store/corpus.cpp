#include "store/corpus.h"

#include <array>
#include <cctype>
#include <map>
#include <sstream>

#include "base/files.h"

namespace kw {

namespace {

/// Only ever appended to.
constexpr std::array<std::string_view, 1> kMigrations{R"sql(
CREATE TABLE repositories (id INTEGER PRIMARY KEY, source TEXT NOT NULL, is_dataset INTEGER NOT NULL,
                           origin TEXT NOT NULL);
CREATE TABLE files (id INTEGER PRIMARY KEY, repository INTEGER NOT NULL REFERENCES repositories ON DELETE CASCADE,
                    path TEXT NOT NULL, content TEXT NOT NULL);
CREATE INDEX files_by_repository ON files (repository);
CREATE TABLE excerpts (id INTEGER PRIMARY KEY, file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE,
                       name TEXT NOT NULL, language TEXT NOT NULL, line INTEGER NOT NULL, text TEXT NOT NULL);
CREATE INDEX excerpts_by_file ON excerpts (file);
CREATE VIRTUAL TABLE words USING fts5(name, path, text, tokenize = 'porter unicode61');
CREATE TRIGGER forget_words AFTER DELETE ON excerpts BEGIN DELETE FROM words WHERE rowid = old.id; END;
)sql"};

constexpr int kMostWords = 64;

/// With a space for each sign, and at each hump of a name: "RMSNorm_fwd" gives "RMS Norm fwd".
std::string split_words(const std::string& text) {
  const auto is = [&](int (*kind)(int), size_t at) {
    return at < text.size() && kind(static_cast<unsigned char>(text[at])) != 0;
  };
  std::string words;
  for (size_t i = 0; i < text.size(); ++i) {
    if (is(isupper, i) && (is(islower, i - 1) || (is(isupper, i - 1) && is(islower, i + 1)))) words += ' ';
    words += is(isalnum, i) || !is(isascii, i) ? text[i] : ' ';
  }
  return words;
}

/// Also with neighbours joined, so that "layernorm" and "layer norm" find each other.
std::vector<std::string> terms_of(const std::string& text) {
  std::vector<std::string> terms;
  std::istringstream words(split_words(text));
  std::string before;
  for (std::string word; terms.size() < kMostWords && words >> word; before = word) {
    terms.push_back(word);
    if (!before.empty()) terms.push_back(before + word);
  }
  return terms;
}

std::string indexed(const std::string& text) {
  std::string all;
  for (const std::string& term : terms_of(text)) all += term + " ";
  return all;
}

}  // namespace

Corpus::Corpus(const std::string& path) : database_(path, kMigrations) {}

void Corpus::replace(const std::string& source, bool is_dataset, const std::function<void(const AddFile&)>& fill) {
  const std::scoped_lock lock(mutex_);
  const auto insert = [&](const std::string& sql, const Database::Row& values) {
    return number_in(database_.run(sql + " RETURNING id", values).at(0), 0);
  };
  std::map<std::string, int64_t> repositories;
  database_.transaction([&] {
    database_.run("DELETE FROM repositories WHERE source = ?", {source});
    fill([&](const Origin& origin, const CorpusFile& file) {
      const auto [repository, is_new] = repositories.try_emplace(origin_text(origin));
      if (is_new) {
        repository->second =
            insert("INSERT INTO repositories VALUES (NULL, ?, ?, ?)", {source, int64_t{is_dataset}, repository->first});
      }
      // A dataset's own copy holds its files.
      const int64_t id = insert("INSERT INTO files VALUES (NULL, ?, ?, ?)",
                                {repository->second, file.path, is_dataset ? "" : file.content});
      for (const Excerpt& excerpt : file.excerpts) {
        const int64_t row = insert("INSERT INTO excerpts VALUES (NULL, ?, ?, ?, ?, ?)",
                                   {id, excerpt.name, excerpt.language, excerpt.line, excerpt.text});
        database_.run("INSERT INTO words (rowid, name, path, text) VALUES (?, ?, ?, ?)",
                      {row, indexed(excerpt.name), indexed(file.path), excerpt.text});
      }
    });
  });
}

std::vector<CorpusHit> Corpus::search(const std::string& words, const std::string& language, int64_t most) {
  std::string query;
  for (const std::string& term : terms_of(words)) query += (query.empty() ? "\"" : " OR \"") + term + "\"";
  if (query.empty()) return {};
  const std::scoped_lock lock(mutex_);
  std::vector<CorpusHit> hits;
  for (const Database::Row& row : database_.run(
           "SELECT e.name, language, line, e.text, f.path, origin FROM words JOIN excerpts e ON e.id = words.rowid "
           "JOIN files f ON f.id = file JOIN repositories r ON r.id = repository "
           "WHERE words MATCH ?1 AND ?2 IN ('', language) ORDER BY bm25(words, 10, 4, 1), e.id LIMIT ?3",
           {query, language, most})) {
    hits.push_back({{text_in(row, 0), text_in(row, 1), number_in(row, 2), text_in(row, 3)},
                    text_in(row, 4),
                    origin_from(text_in(row, 5))});
  }
  return hits;
}

void Corpus::for_each_file(const std::string& language, const AddFile& take) {
  const std::scoped_lock lock(mutex_);
  for (const Database::Row& row : database_.run(
           "SELECT f.id, path, origin FROM files f JOIN repositories r ON r.id = repository WHERE NOT is_dataset AND "
           "(?1 = '' OR EXISTS (SELECT 1 FROM excerpts WHERE file = f.id AND language = ?1)) ORDER BY f.id",
           {language})) {
    for (const Database::Row& content : database_.run("SELECT content FROM files WHERE id = ?", {row.at(0)})) {
      take(origin_from(text_in(row, 2)), {text_in(row, 1), text_in(content, 0)});
    }
  }
}

std::string corpus_path() { return state_folder() + "/corpus.sqlite"; }

}  // namespace kw
