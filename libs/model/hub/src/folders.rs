//! Which of this machine's folders a caller may name as a model.
//!
//! The restriction is global to the process, so that no code path that resolves a model can bypass it.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::Error;

static ROOTS: OnceLock<Vec<PathBuf>> = OnceLock::new();

#[derive(Clone, clap::Args)]
#[group(id = "folders")]
pub struct FolderArgs {
    /// The folders that callers may submit models from [default: none, but any for a keyless `up` or `run`]
    #[arg(long, env = "GAUNTLET_MODEL_FOLDERS", value_delimiter = ',', value_name = "DIR")]
    model_folders: Vec<String>,
}

impl FolderArgs {
    pub fn is_given(&self) -> bool {
        self.model_folders.iter().any(|folder| !folder.is_empty())
    }

    /// Restricts the process, from now on, to reading models from these folders.
    pub fn confine(&self) -> std::io::Result<()> {
        let resolve = |folder: &String| {
            let failed = |error| std::io::Error::other(format!("--model-folders: {folder}: {error}"));
            Path::new(folder).canonicalize().map_err(failed)
        };
        let roots =
            self.model_folders.iter().filter(|folder| !folder.is_empty()).map(resolve).collect::<Result<_, _>>()?;
        ROOTS.get_or_init(|| roots);
        Ok(())
    }
}

pub fn is_confined() -> bool {
    ROOTS.get().is_some()
}

/// Resolves a folder that is not a model, such as an engine's repository, under the same `--model-folders` rule.
pub fn allowed_folder(path: &str) -> Result<PathBuf, Error> {
    match find(path) {
        Ok(None) | Err(Error::NotAFolder) => Err(Error::NoSuchFolder),
        found => found?.ok_or(Error::NoSuchFolder),
    }
}

/// The folder that `model` names, if it names one.
pub fn find(model: &str) -> Result<Option<PathBuf>, Error> {
    let path = Path::new(model);
    let path = match ROOTS.get() {
        Some(_) if path.is_relative() => return Ok(None),
        Some(roots) => within(roots, path)?,
        None if !path.exists() => return Ok(None),
        None => path.canonicalize().map_err(gauntlet_checkpoint::Error::io(path))?,
    };
    if path.is_dir() { Ok(Some(path)) } else { Err(Error::NotAFolder) }
}

/// Applies the restriction to a subfolder of a model, before its files are read.
pub fn check_links(subfolder: &Path) -> Result<(), Error> {
    ROOTS.get().map_or(Ok(()), |roots| within(roots, subfolder).map(drop))
}

/// Resolves `path`, and refuses it if it, or a link in it, leads outside `roots`. The error does not reveal whether an
/// outside path exists. Subfolders are not searched: see [`check_links`].
fn within(roots: &[PathBuf], path: &Path) -> Result<PathBuf, Error> {
    let resolve = |path: &Path| path.canonicalize().ok().filter(|real| roots.iter().any(|root| real.starts_with(root)));
    let folder = resolve(path).ok_or(Error::NotAllowed)?;
    let mut files = std::fs::read_dir(&folder).into_iter().flatten().flatten();
    match files.find(|file| resolve(&file.path()).is_none()) {
        Some(link) => Err(Error::LinkNotAllowed(link.file_name().display().to_string())),
        None => Ok(folder),
    }
}
