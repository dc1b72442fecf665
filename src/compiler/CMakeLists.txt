add_layer(compiler kw_hardware nlohmann_json::nlohmann_json)
