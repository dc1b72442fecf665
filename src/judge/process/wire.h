#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <utility>

// The edge between requests and replies as structs, and the JSON that goes to workers and comes back. A request's
// fields are its handler's arguments, by name. A reply must have every field that is not optional.

template <class T>
struct nlohmann::adl_serializer<std::optional<T>> {
  template <class Json>
  static void to_json(Json& json, const std::optional<T>& value) {
    json = value ? Json(*value) : Json();
  }
  template <class Json>
  static void from_json(const Json& json, std::optional<T>& value) {
    value = json.is_null() ? std::nullopt : std::optional(json.template get<T>());
  }
};

#define KW_WIRE_PUT(field) json[#field] = self.field;
#define KW_WIRE_TAKE(field) kw::take_field(json, #field, self.field);

/// Inside a request's struct: its handler's name, the type of its reply, and its fields.
#define KW_REQUEST(name, ReplyType, ...)                                                   \
  static constexpr std::string_view handler = name;                                        \
  using Reply = ReplyType;                                                                 \
  static void put_fields([[maybe_unused]] auto& json, [[maybe_unused]] const auto& self) { \
    __VA_OPT__(NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(KW_WIRE_PUT, __VA_ARGS__)))        \
  }

/// After a struct that is part of a request.
#define KW_SENT(Type, ...) \
  void to_json(auto& json, const Type& self) { NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(KW_WIRE_PUT, __VA_ARGS__)) }

/// After a struct that is a reply, or part of one.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define KW_RECEIVED(Type, ...) \
  void from_json(const auto& json, Type& self) { NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(KW_WIRE_TAKE, __VA_ARGS__)) }
// NOLINTEND(bugprone-macro-parentheses)

namespace kw {

/// A reply that does not have its request's type. Whatever ran in the worker may have written it.
struct MalformedReply : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class T>
void take_field(const nlohmann::json& json, const char* name, T& value) {
  json.at(name).get_to(value);
}

template <class T>
void take_field(const nlohmann::json& json, const char* name, std::optional<T>& value) {
  if (json.contains(name)) json.at(name).get_to(value);
}

template <class Request>
nlohmann::json arguments_of(const Request& request) {
  nlohmann::json arguments = nlohmann::json::object();
  Request::put_fields(arguments, request);
  return arguments;
}

template <class Request>
typename Request::Reply reply_to([[maybe_unused]] const nlohmann::json& reply) {
  if constexpr (!std::is_void_v<typename Request::Reply>) {
    try {
      return reply.get<typename Request::Reply>();
    } catch (const nlohmann::json::exception& error) {
      throw MalformedReply(error.what());
    }
  }
}

/// Runs the request in `callee`, such as a Worker. `more` are the further arguments of its `call`.
template <class Request, class Callee, class... More>
typename Request::Reply ask(Callee&& callee, const Request& request, More&&... more) {
  return reply_to<Request>(callee.call(Request::handler, arguments_of(request), std::forward<More>(more)...));
}

}  // namespace kw
