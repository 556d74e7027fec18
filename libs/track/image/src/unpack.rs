//! Turns an image's layers into a folder of files.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::{Component, Path};

use anyhow::{Context, ensure};

use crate::layer::WHITEOUT;

/// Lays a layer over what is in `root`. Files are replaced and never written to, since other roots may share them.
pub fn apply(layer: impl Read, root: &Path) -> anyhow::Result<()> {
    let root = root.canonicalize()?;
    for entry in tar::Archive::new(layer).entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let (path, is_plain) = (root.join(&name), name.components().all(|part| matches!(part, Component::Normal(_))));
        let is_behind_link = path.ancestors().skip(1).any(Path::is_symlink);
        ensure!(is_plain && !is_behind_link, "{} leaves the image", name.display());
        let file = name.file_name().context("a layer has a file with no name")?.to_string_lossy();
        if let Some(deleted) = file.strip_prefix(WHITEOUT) {
            ensure!(!["", ".", ".."].contains(&deleted), "{} deletes no file", name.display());
            remove(&path.with_file_name(deleted))?;
            continue;
        }
        if !entry.header().entry_type().is_dir() || !path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            remove(&path)?;
        }
        entry.unpack_in(&root)?;
    }
    Ok(())
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// Fills the empty folder `to` with hard links to the files of `from`.
pub fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (kind, from, to) = (entry.file_type()?, entry.path(), to.join(entry.file_name()));
        if kind.is_dir() {
            fs::create_dir(&to).and_then(|()| link_tree(&from, &to))?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(from)?, to)?;
        } else {
            fs::hard_link(from, to)?;
        }
    }
    Ok(())
}
