//! A file that a command writes at its end.

use std::path::Path;

use anyhow::Context;

/// Finds out before the work, and leaves nothing behind.
pub fn check_writable(flag: &str, path: &Path) -> anyhow::Result<()> {
    let existed = path.exists();
    let opened = std::fs::File::options().create(true).append(true).open(path);
    opened.with_context(|| format!("{flag}: cannot write {}", path.display()))?;
    if !existed {
        std::fs::remove_file(path)?;
    }
    Ok(())
}
