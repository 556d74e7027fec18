//! OCI images of engines. Each is stored as its own OCI layout in the data folder. If there is a registry, that folder
//! is only a cache.

mod layer;
mod layout;
mod registry;
mod unpack;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Context;
pub use layer::Layer;
use registry::Registry;
use tempfile::TempDir;
use tokio::task::spawn_blocking;

/// How long a registry's image stays cached after its last use, and how long what a killed process left behind stays.
const KEEP_UNUSED_FOR: Duration = Duration::from_secs(2 * 24 * 3600);
const SCRATCH_PREFIX: &str = ".tmp";
/// A layout with this file is only a cache, and may be deleted.
const IN_REGISTRY: &str = "in-registry";

/// The folder of an image that holds the build's outputs. It is also the engine's working directory.
pub const ENGINE: &str = "/engine";
/// The path at which an engine finds its model.
pub const MODEL: &str = "/model";
/// Each engine has a network of its own, so all can take the same port.
pub const PORT: u16 = 8000;

pub fn start_command(start: &[String]) -> Vec<String> {
    start.iter().map(|word| word.replace("{model}", MODEL).replace("{port}", &PORT.to_string())).collect()
}

#[derive(Clone, clap::Args)]
#[group(id = "images")]
pub struct Args {
    /// Keep engines' images in a registry, through skopeo: HOST[/PREFIX], after http:// for no TLS [default: in the data folder]
    #[arg(long, env = "GAUNTLET_REGISTRY", value_name = "URL")]
    registry: Option<String>,
}

impl Args {
    pub fn open(&self, data: &Path) -> io::Result<Images> {
        let registry = self.registry.as_deref().filter(|registry| !registry.is_empty()).map(Registry::new);
        Ok(Images { folder: std::path::absolute(data)?.join("images"), registry })
    }
}

pub struct Pushed {
    /// The hash of the manifest, as `sha256:...`.
    pub digest: String,
    /// Where the image is, in the form that skopeo takes.
    pub location: String,
}

#[derive(Clone)]
pub struct Images {
    folder: PathBuf,
    registry: Option<Registry>,
}

impl Images {
    fn layout(&self, digest: &str) -> anyhow::Result<PathBuf> {
        Ok(self.folder.join(layout::digits(digest)?))
    }

    fn shared(&self) -> PathBuf {
        self.folder.join("layers")
    }

    fn scratch(&self) -> io::Result<TempDir> {
        fs::create_dir_all(&self.folder)?;
        TempDir::with_prefix_in(SCRATCH_PREFIX, &self.folder)
    }

    fn keep(&self, staging: &Path, digest: &str) -> anyhow::Result<PathBuf> {
        let layout = self.layout(digest)?;
        fs::rename(staging, &layout).or_else(|error| if layout.is_dir() { Ok(()) } else { Err(error) })?;
        File::open(&layout)?.set_modified(SystemTime::now())?;
        layout::share(&layout, &self.shared(), digest)?;
        self.tidy();
        Ok(layout)
    }

    /// Removes what is stale, and the layers that no image has. What cannot be removed now is tried again next time.
    fn tidy(&self) {
        let list = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
        for entry in list(self.folder.clone()).filter(|entry| entry.path() != self.shared()) {
            let is_scratch = entry.file_name().as_encoded_bytes().starts_with(SCRATCH_PREFIX.as_bytes());
            let last_used = entry.metadata().and_then(|found| found.modified());
            let is_stale = last_used.is_ok_and(|time| time + KEEP_UNUSED_FOR < SystemTime::now());
            if is_stale && (is_scratch || self.registry.is_some() && entry.path().join(IN_REGISTRY).exists()) {
                _ = fs::remove_dir_all(entry.path());
            }
        }
        for layer in list(self.shared()).filter(|layer| layer.metadata().is_ok_and(|found| found.nlink() == 1)) {
            _ = fs::remove_file(layer.path());
        }
    }

    /// Stores an image, and uploads it if there is a registry. `layers` are tar files. The same layers and command
    /// always give the same digest.
    pub async fn push(&self, repository: &str, layers: Vec<PathBuf>, command: Vec<String>) -> anyhow::Result<Pushed> {
        let staging = self.scratch()?;
        let (folder, shared) = (staging.path().to_owned(), self.shared());
        let digest = spawn_blocking(move || layout::write(&folder, &shared, &layers, &command)).await??;
        let layout = self.keep(staging.path(), &digest)?;
        let Some(registry) = &self.registry else {
            return Ok(Pushed { digest, location: format!("oci:{}", layout.display()) });
        };
        registry.push(&layout, repository, &digest).await?;
        fs::write(layout.join(IN_REGISTRY), "")?;
        Ok(Pushed { location: registry.location(repository, &digest), digest })
    }

    /// It is no error if there is no such image.
    pub async fn delete(&self, repository: &str, digest: &str) -> anyhow::Result<()> {
        let layout = self.layout(digest)?;
        if let Some(registry) = &self.registry {
            registry.delete(repository, digest).await?;
        }
        if layout.is_dir() {
            // The move makes the image vanish whole, even if this process is killed.
            fs::rename(layout, self.scratch()?.path().join("deleted"))?;
        }
        self.tidy();
        Ok(())
    }

    /// Returns the image's layout on this machine. It probably has the layers `likely`.
    async fn fetch(&self, repository: &str, digest: &str, likely: &[String]) -> anyhow::Result<PathBuf> {
        let staging = self.scratch()?;
        if !self.layout(digest)?.is_dir() {
            let missing = || format!("the image {digest} is not in the data folder, and there is no --registry");
            layout::borrow(staging.path(), &self.shared(), likely)?;
            self.registry.as_ref().with_context(missing)?.pull(repository, digest, staging.path()).await?;
            fs::write(staging.path().join(IN_REGISTRY), "")?;
        }
        self.keep(staging.path(), digest)
    }

    pub fn roots(&self, repository: &str) -> io::Result<Roots> {
        Ok(Roots { images: self.clone(), repository: repository.into(), folder: self.scratch()?, first: None })
    }
}

/// Unpacked images, which last as long as this does. Those that build on the first share its files.
pub struct Roots {
    images: Images,
    repository: String,
    folder: TempDir,
    /// The first image's layers and folder.
    first: Option<(Vec<String>, PathBuf)>,
}

impl Roots {
    /// Checks the image against its digest, and returns the folder with its files.
    pub async fn unpack(&mut self, digest: &str) -> anyhow::Result<PathBuf> {
        let (known, known_root) = self.first.clone().unwrap_or_default();
        let (root, owned) = (tempfile::tempdir_in(&self.folder)?.keep(), digest.to_owned());
        let fetched = self.images.fetch(&self.repository, digest, &known).await;
        let unpack = move || {
            let layout = fetched?;
            let layers = layout::layers(&layout, &owned)?;
            let rest = layers.strip_prefix(known.as_slice()).filter(|_| !known.is_empty());
            if rest.is_some() {
                unpack::link_tree(&known_root, &root)?;
            }
            for layer in rest.unwrap_or(&layers) {
                unpack::apply(layout::open(&layout, layer)?, &root)?;
            }
            anyhow::Ok((layers, root))
        };
        let unpacked = spawn_blocking(unpack).await?;
        let layout = self.images.layout(digest)?;
        if unpacked.is_err() && layout.join(IN_REGISTRY).exists() {
            fs::remove_dir_all(layout)?;
            self.images.tidy();
        }
        let (layers, root) = unpacked?;
        self.first.get_or_insert((layers, root.clone()));
        Ok(root)
    }
}

#[cfg(test)]
mod tests;
