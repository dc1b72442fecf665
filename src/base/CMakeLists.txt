find_library(CSV_LIBRARY libcsv.a REQUIRED)
add_layer(base ${CSV_LIBRARY})
