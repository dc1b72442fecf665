find_library(CSV_LIBRARY csv REQUIRED)
add_layer(base ${CSV_LIBRARY})
