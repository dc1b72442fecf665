#include "search/writing/http_client.h"

#include <curl/curl.h>
#include <unistd.h>

#include <array>
#include <memory>

#include "base/error.h"
#include "base/files.h"

namespace kw {

namespace {

constexpr long kConnectS = 20;
constexpr long kReplyS = 7200;
constexpr size_t kMostBodyBytes = size_t{64} << 20;

size_t append_to(char* data, size_t /*one*/, size_t size, void* body) {
  return static_cast<std::string*>(body)->append(data, size).size() <= kMostBodyBytes ? size : 0;
}

/// The wheel's libcurl was not built for this system, and does not know where it keeps its certificates.
void trust_the_system(CURL* curl) {
  for (const char* bundle : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                             "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/ca-bundle.pem"}) {
    if (access(bundle, R_OK) != 0) continue;
    curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
    curl_easy_setopt(curl, CURLOPT_PROXY_CAINFO, bundle);
    return;
  }
}

/// libcurl reads the other variables itself.
void follow_environment(CURL* curl, const std::string& url) {
  const auto take = [&](CURLoption option, const char* variable) {
    const std::string value = environment_variable(variable);
    if (!value.empty()) curl_easy_setopt(curl, option, value.c_str());
  };
  if (url.starts_with("http:") && environment_variable("http_proxy").empty()) take(CURLOPT_PROXY, "HTTP_PROXY");
  for (const char* variable : {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"}) {
    take(CURLOPT_CAINFO, variable);
    take(CURLOPT_PROXY_CAINFO, variable);
  }
  take(CURLOPT_CAPATH, "SSL_CERT_DIR");
}

}  // namespace

HttpAnswer post_json(const std::string& url, const std::string& body, const std::string& bearer_token) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  ensure(started == CURLE_OK && handle, "libcurl starts");
  CURL* curl = handle.get();
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all);
  curl_slist_append(headers.get(), "Expect:");
  if (!bearer_token.empty()) curl_slist_append(headers.get(), ("Authorization: Bearer " + bearer_token).c_str());

  HttpAnswer answer;
  std::array<char, CURL_ERROR_SIZE> cause{};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "kernelwright");
  curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.c_str());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, append_to);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &answer.body);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause.data());
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectS);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, kReplyS);
  curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);  // a model may think for longer than a router remembers
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  trust_the_system(curl);
  follow_environment(curl, url);

  const CURLcode result = curl_easy_perform(curl);
  const auto number = [&](CURLINFO what) {
    long value = 0;
    curl_easy_getinfo(curl, what, &value);
    return static_cast<int>(value);
  };
  if (result != CURLE_OK) {
    return {.body = cause[0] != '\0' ? cause.data() : curl_easy_strerror(result),
            .is_hopeless = result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE ||
                           number(CURLINFO_HTTP_CONNECTCODE) / 100 == 4};
  }
  answer.status = number(CURLINFO_RESPONSE_CODE);
  curl_off_t retry_after_s = 0;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &retry_after_s);
  if (retry_after_s > 0) answer.retry_after_s = retry_after_s;
  return answer;
}

}  // namespace kw
