//! Finds a model on the Hugging Face hub, in a folder or in the program itself, and pins it to one revision.

mod base_name;
mod built_in;
mod client;
mod folders;
mod foreign;
mod package;
mod sources;
mod trained;
mod version;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use gauntlet_checkpoint::{CONFIG_FILE, Checkpoint, HEAD_FILE, TrainedHead, file_names};

pub use crate::built_in::{BuiltIn, DEFAULT_JUDGE, DEFAULT_REWARD_MODEL, DEFAULT_SAFETY_SCORER};
pub use crate::client::InUse;
use crate::client::Repo;
pub use crate::folders::{FolderArgs, allowed_folder, is_confined};
pub use crate::foreign::{Found, InspectedForeign};
pub use crate::sources::{PartArgs, Sources, own_revision};
pub use crate::trained::{DEFAULT_BACKBONE, is_trained, trained_name};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no such folder, and it is not a Hugging Face repo of the form org/name[@revision]")]
    NoSuchModel,
    #[error("it is a file: name the folder that holds config.json and the weights")]
    NotAFolder,
    #[error("it holds no model itself: name a folder within it, such as {}", .0.display())]
    ModelWithin(PathBuf),
    #[error("there is no such folder within this platform's --model-folders")]
    NotAllowed,
    #[error("there is no such folder")]
    NoSuchFolder,
    #[error("its {0} is a link that is broken, or leads outside this platform's --model-folders")]
    LinkNotAllowed(String),
    #[error("the folder has changed since it was validated: submit it again")]
    FolderChanged,
    #[error("the built-in models are {}", BuiltIn::names())]
    NoSuchBuiltIn,
    #[error("only the platform that trained it has it, as a reward model or a judge")]
    TrainedElsewhere,
    /// The error comes from a model that this one depends on: its base, its tokenizer or its backbone.
    #[error("its {role} {name}: {cause}{}", if *role == "base" { " (--base names another)" } else { "" })]
    Part { role: &'static str, name: String, cause: Box<Error> },
    #[error("it is an adapter, and its adapter_config.json names no base: give one with --base")]
    NoBase,
    #[error(
        "it is an adapter of {0}, which is neither a repo nor a local folder with a model: give its base with --base"
    )]
    UnknownBase(String),
    #[error(
        "it holds an adapter beside whole weights, which may or may not include it: to serve the adapter, give its base \
         with --base, or else move adapter_model.* away"
    )]
    AdapterBesideWeights,
    #[error("its weights are not those that the head was trained on: train it again")]
    BackboneChanged,
    /// The failure is permanent, so a retry will not help. For example, the repo is gated or does not exist.
    #[error("{0}")]
    Refused(String),
    #[error("cannot fetch it from the hub: {0}")]
    HubFailed(String),
    #[error("cannot write to {}: {cause}", folder.display())]
    Cache { folder: PathBuf, cause: std::io::Error },
    #[error(transparent)]
    Checkpoint(#[from] gauntlet_checkpoint::Error),
}

impl Error {
    fn of(self, role: &'static str, name: impl fmt::Display) -> Self {
        Self::Part { role, name: name.to_string(), cause: Box::new(self) }
    }

    /// Whether the network or the disk failed, rather than the model being bad, so that a retry may succeed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Part { cause, .. } => cause.is_transient(),
            Self::HubFailed(_) | Self::Cache { .. } | Self::Checkpoint(gauntlet_checkpoint::Error::Io { .. }) => true,
            _ => false,
        }
    }
}

/// A progress callback. Its arguments are the file's name, the bytes downloaded so far, and the file's size.
pub type OnDownload = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Folder(PathBuf),
    Hub {
        repo: String,
        revision: Option<String>,
    },
    BuiltIn(BuiltIn),
    /// The file of a head that the platform has trained.
    Trained(Arc<[u8]>),
}

/// A validated checkpoint. Its weights may still be on the hub.
pub struct Inspected {
    /// The commit, or the fingerprint of a folder. The revisions of an adapter's base and of a tokenizer taken from
    /// another model are appended, each after a `+`.
    pub revision: String,
    pub checkpoint: Checkpoint,
    /// The base model, if this is an adapter. A repo is written as `org/name@commit`.
    pub base: Option<String>,
    /// Where the tokenizer comes from, if it is not the model's own.
    pub tokenizer: Option<String>,
    pub warnings: Vec<String>,
}

impl Source {
    /// Parses a built-in name, a path or `org/name[@revision]`. An existing folder wins over a repo of the same name.
    pub fn parse(model: &str) -> Result<Self, Error> {
        if model.starts_with(built_in::PREFIX) {
            return BuiltIn::named(model).map(Self::BuiltIn).ok_or(Error::NoSuchBuiltIn);
        }
        if is_trained(model) {
            return Err(Error::TrainedElsewhere);
        }
        if let Some(folder) = folders::find(model)? {
            return Ok(Self::Folder(folder));
        }
        Self::repo(model).ok_or(Error::NoSuchModel)
    }

    fn repo(model: &str) -> Option<Self> {
        let (repo, revision) = model.split_once('@').map_or((model, None), |(repo, revision)| (repo, Some(revision)));
        let is_name = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let is_repo = repo.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name));
        (is_repo && revision.is_none_or(|revision| revision.split('/').all(is_name)))
            .then(|| Self::Hub { repo: repo.to_owned(), revision: revision.map(str::to_owned) })
    }

    /// Returns a name that does not depend on the working directory: a folder becomes its absolute path.
    pub fn canonical(model: &str) -> String {
        Self::parse(model).map_or_else(|_| model.to_owned(), |source| source.to_string())
    }

    /// Returns a name for the same weights later on. `revision` is one that a fetch found.
    pub fn pinned_name(&self, revision: &str) -> String {
        match self {
            Self::Hub { repo, .. } => format!("{repo}@{}", own_revision(revision)),
            other => other.to_string(),
        }
    }

    /// Loads the head if this is a trained scorer, without any network access.
    pub fn trained_head(&self) -> Result<Option<TrainedHead>, Error> {
        Ok(match self {
            Self::BuiltIn(model) => Some(model.head()?),
            Self::Trained(file) => Some(TrainedHead::parse(file.to_vec())?),
            Self::Folder(folder) if folder.join(HEAD_FILE).is_file() && !folder.join(CONFIG_FILE).is_file() => {
                Some(TrainedHead::read(folder)?)
            }
            _ => None,
        })
    }

    /// A revision that can be computed offline: the hash of a trained head, or the fingerprint of a folder. It is empty
    /// for a repo on the hub.
    pub fn local_revision(&self) -> Result<String, Error> {
        Ok(match (self.trained_head()?, self) {
            (Some(head), _) => blake3::hash(head.file()).to_hex()[..40].to_owned(),
            (None, Self::Folder(folder)) => fingerprint(folder)?,
            _ => String::new(),
        })
    }

    /// As [`Sources::inspect`], with no base or tokenizer named.
    pub async fn inspect(&self, pinned: Option<&str>) -> Result<Inspected, Error> {
        Sources::from(self.clone()).inspect(pinned).await
    }

    /// As [`Sources::fetch`], with no base or tokenizer named.
    pub async fn fetch(&self, pinned: Option<&str>, on_download: OnDownload) -> Result<Inspected, Error> {
        Sources::from(self.clone()).fetch(pinned, on_download).await
    }

    async fn find_scorer(
        &self,
        head: TrainedHead,
        pinned: Option<&str>,
        download: Option<OnDownload>,
    ) -> Result<Inspected, Error> {
        let (revision, name) = (self.unchanged(pinned)?, head.config.backbone.clone());
        let backbone = async {
            let (source, has_weights) = (Self::parse(&name)?, download.is_some());
            let Inspected { checkpoint, .. } = Sources::from(source.clone()).find_network(None, download).await?;
            let may_have_changed = has_weights && matches!(source, Self::Folder(_));
            if may_have_changed && checkpoint.weights_digest()? != head.config.backbone_digest {
                return Err(Error::BackboneChanged);
            }
            Ok(checkpoint.with_head(head)?)
        };
        let checkpoint = Box::pin(backbone).await.map_err(|cause| cause.of("backbone", &name))?;
        Ok(Inspected { revision, checkpoint, base: None, tokenizer: None, warnings: Vec::new() })
    }

    fn unchanged(&self, pinned: Option<&str>) -> Result<String, Error> {
        let revision = self.local_revision()?;
        if pinned.is_some_and(|pinned| pinned != revision) { Err(Error::FolderChanged) } else { Ok(revision) }
    }

    /// Returns a folder with the model's config and tokenizer, without checking that we can serve the model.
    pub async fn support_files(&self) -> Result<PathBuf, Error> {
        match self {
            Self::Folder(folder) => Ok(folder.clone()),
            Self::Hub { repo, revision } => Ok(Repo::new(repo)?.snapshot(revision.as_deref()).await?.folder),
            Self::BuiltIn(_) | Self::Trained(_) => Err(Error::NoSuchModel),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => write!(f, "{}", folder.display()),
            Self::Hub { repo, revision: None } => write!(f, "{repo}"),
            Self::Hub { repo, revision: Some(revision) } => write!(f, "{repo}@{revision}"),
            Self::BuiltIn(model) => f.write_str(model.name()),
            Self::Trained(file) => f.write_str(&trained_name(file)),
        }
    }
}

/// A folder's equivalent of a commit: a hash of the names, sizes and modification times of the model's files, so the
/// weights need not be read.
pub fn fingerprint(folder: &Path) -> Result<String, gauntlet_checkpoint::Error> {
    let mut hasher = blake3::Hasher::new();
    let usual =
        file_names(folder)?.into_iter().filter(|file| client::is_small_file(file) || file.ends_with(".safetensors"));
    for file in usual.chain(package::further_files(folder)) {
        let path = folder.join(&file);
        let stamp = fs::metadata(&path).and_then(|metadata| Ok((metadata.len(), metadata.modified()?)));
        let (size, modified) = stamp.map_err(gauntlet_checkpoint::Error::io(&path))?;
        let modified = modified.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_nanos();
        hasher.update(format!("{file} {size} {modified}\n").as_bytes());
    }
    Ok(hasher.finalize().to_hex()[..40].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_repo_with_or_without_a_revision() {
        for model in ["org/name-1.5", "org/name@v2", "org/name@refs/pr/3"] {
            assert!(matches!(Source::parse(model), Ok(source @ Source::Hub { .. }) if source.to_string() == model));
        }
    }

    #[test]
    fn a_path_that_does_not_exist_is_not_sent_to_the_hub() {
        for model in ["", "name", "./absent", "../absent", "/no/such", "a/b/c", "org/name@", "org/name@../x", "a/b?c"] {
            assert!(matches!(Source::parse(model), Err(Error::NoSuchModel)), "{model}");
        }
    }
}
