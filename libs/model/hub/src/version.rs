//! Detects that the model behind a name has changed.

use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::client::{Repo, TEMPLATES, files_below, is_small_file};
use crate::{Error, Source, package};

impl Source {
    /// Returns a string that changes when the repo's branch moves, or a model file in the folder is written or
    /// replaced.
    pub async fn version(&self) -> Result<String, Error> {
        match self {
            Self::Hub { repo, revision } => Ok(Repo::new(repo)?.snapshot(revision.as_deref()).await?.commit),
            Self::Folder(folder) => Ok(stamps(folder)),
            Self::BuiltIn(_) | Self::Trained(_) => Ok(self.to_string()),
        }
    }
}

/// Lists each model file's size, mtime and ctime. A copy can preserve the first two, but not the ctime.
fn stamps(folder: &Path) -> String {
    let templates = files_below(&folder.join(TEMPLATES)).into_iter().map(|file| format!("{TEMPLATES}/{file}"));
    let mut files = gauntlet_checkpoint::file_names(folder).unwrap_or_default();
    files.extend(templates);
    let mut stamps = String::new();
    files.retain(|file| is_small_file(file) || file.ends_with(".safetensors"));
    for file in files.into_iter().chain(package::further_files(folder)) {
        let stamp = folder.join(&file).metadata().map(|it| (it.len(), it.mtime(), it.ctime(), it.ctime_nsec()));
        _ = writeln!(stamps, "{file} {:?}", stamp.ok());
    }
    stamps
}
