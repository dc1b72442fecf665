#include "base/digest.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <array>
#include <memory>

#include "base/error.h"
#include "base/open_file.h"

namespace kw {

namespace {

constexpr size_t kKeptBytes = 16;

class Sha256 {
 public:
  Sha256() { ensure(EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) == 1, "OpenSSL has SHA-256"); }

  void add(std::string_view bytes) { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }

  std::string digits() {
    std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
    EVP_DigestFinal_ex(context_.get(), bytes.data(), nullptr);
    return fmt::format("{:02x}", fmt::join(bytes.begin(), bytes.begin() + kKeptBytes, ""));
  }

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

std::string digest(std::string_view text) {
  Sha256 hash;
  hash.add(text);
  return hash.digits();
}

std::string digest_of_file(const std::string& path) {
  const OpenFile file(path, O_RDONLY, "read " + path);
  std::string block(size_t{1} << 20, '\0');
  Sha256 hash;
  while (const ssize_t count = read(file.descriptor(), block.data(), block.size())) {
    if (count < 0) file.fail();
    hash.add({block.data(), static_cast<size_t>(count)});
  }
  return hash.digits();
}

uint64_t number_of_digest(const std::string& digits) { return std::stoull(digits.substr(0, 16), nullptr, 16); }

std::string first_digest(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : text) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return fmt::format("{:016x}", hash);
}

}  // namespace kw
