find_package(SQLite3 REQUIRED)
add_layer(store kw_base nlohmann_json::nlohmann_json SQLite::SQLite3)
