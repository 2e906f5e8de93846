//! What the fuzz targets share.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::LazyLock;

use tempfile::TempDir;

/// Writes a file for a reader that takes a path.
pub fn saved(name: &str, bytes: &[u8]) -> PathBuf {
    static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new_in("/dev/shm").unwrap());
    let path = FOLDER.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    path
}

/// A message must not hand the input's control characters to a terminal.
pub fn assert_printable(message: impl Display) {
    let message = message.to_string();
    let steers = |c: char| c.is_control() && c != '\n';
    assert!(!message.contains(steers), "{message:?}");
}
