#pragma once

// SQLite's POSIX locks belong to the process, which loses them all when any of its code closes the file: a backup, a
// checksum, `open(path).read()`. Another process may then delete the log that this one is writing. This VFS takes the
// same locks on the same bytes, so that other SQLite programs take turns with it, but as open file description locks,
// which belong to the connection. See sqlite.org/howtocorrupt.html, lockingv3.html and walformat.html.
namespace kw {

/// Its name, for `sqlite3_open_v2`. Without `shares_memory` it offers no write-ahead log to share.
const char* locking_vfs(bool shares_memory);

}  // namespace kw
