//! Writes a reproducible tar file, which depends only on its files' names, contents and executable bits.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};

use crate::layout::digest_of;

const MAX_DEPTH: usize = 64;
/// In OCI's layers, an empty file with this prefix deletes a file of the layers below.
pub const WHITEOUT: &str = ".wh.";

pub struct Layer {
    tar: tar::Builder<BufWriter<File>>,
    bytes_left: u64,
}

impl Layer {
    pub fn create(file: &Path, max_bytes: u64) -> io::Result<Self> {
        let mut tar = tar::Builder::new(BufWriter::new(File::create(file)?));
        tar.mode(tar::HeaderMode::Deterministic);
        tar.follow_symlinks(false);
        tar.sparse(false);
        Ok(Self { tar, bytes_left: max_bytes })
    }

    /// Adds `path` recursively, as `name`. Symlinks are stored and never followed. Nothing may change `path` meanwhile.
    ///
    /// `base` is what the layers below have under that name. Only the differences from it are stored.
    pub fn add(&mut self, path: &Path, name: &Path, base: Option<&Path>) -> anyhow::Result<()> {
        let metadata = fs::symlink_metadata(path).with_context(|| format!("cannot read {}", name.display()))?;
        ensure!(name.components().count() <= MAX_DEPTH, "its folders are nested more than {MAX_DEPTH} deep");
        self.bytes_left =
            self.bytes_left.checked_sub(metadata.len() + 512).context("its outputs are over the cap on disk")?;
        if !metadata.is_file() && !metadata.is_dir() && !metadata.is_symlink() {
            bail!("{} is not a file, a folder or a link", name.display());
        }
        let is_reserved = name.file_name().is_some_and(|file| file.as_encoded_bytes().starts_with(WHITEOUT.as_bytes()));
        ensure!(!is_reserved, "{} has a name that images reserve", name.display());
        let base = base.and_then(|base| Some((base, fs::symlink_metadata(base).ok()?)));
        let base = base.filter(|(_, found)| found.file_type() == metadata.file_type());
        if let Some((base, found)) = base.as_ref().filter(|_| metadata.is_file()) {
            let outline = |file: &fs::Metadata| (file.len(), file.permissions().mode() & 0o100);
            if outline(found) == outline(&metadata) && digest_of(base)? == digest_of(path)? {
                return Ok(());
            }
        }
        self.tar.append_path_with_name(path, name)?;
        if metadata.is_dir() {
            self.add_contents(path, name, base.map(|(base, _)| base))?;
        }
        Ok(())
    }

    fn add_contents(&mut self, folder: &Path, name: &Path, base: Option<&Path>) -> anyhow::Result<()> {
        let list = |folder| fs::read_dir(folder)?.map(|it| Ok(it?.file_name())).collect::<io::Result<BTreeSet<_>>>();
        let files = list(folder)?;
        for deleted in base.map(list).transpose()?.unwrap_or_default().difference(&files) {
            let mut header = tar::Header::new_gnu();
            header.set_size(0);
            header.set_mode(0o644);
            self.tar.append_data(&mut header, name.join(format!("{WHITEOUT}{}", deleted.display())), io::empty())?;
        }
        for file in &files {
            self.add(&folder.join(file), &name.join(file), base.map(|base| base.join(file)).as_deref())?;
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        self.tar.into_inner()?.flush()
    }
}
