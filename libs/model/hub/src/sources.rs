//! Puts a model together from what a training run leaves: an adapter needs its base, and a trainer's checkpoint may
//! have no tokenizer of its own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use futures::FutureExt;
use gauntlet_checkpoint::{
    ADAPTER_CONFIG, ADAPTER_FOLDER, ADAPTER_WEIGHTS, Adapter, CONFIG_FILE, Checkpoint, Header, Package, file_names,
    has_tokenizer, has_whole_weights, missing_tokenizer,
};

use crate::client::{Repo, Snapshot};
use crate::{Error, Inspected, OnDownload, Source, base_name};

/// Separates the revisions of a model, its base and its tokenizer.
const REVISION_SEPARATOR: char = '+';

#[derive(Clone, Default, clap::Args)]
#[group(id = "parts")]
pub struct PartArgs {
    /// The base model of an adapter. It also supplies the tokenizer if the checkpoint has none [default: as adapter_config.json says]
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
    /// A repo or folder whose tokenizer replaces the model's [default: its own, or else its parent folder's or its base's]
    #[arg(long, value_name = "MODEL")]
    pub tokenizer: Option<String>,
}

impl PartArgs {
    pub fn sources(&self, model: &str) -> Result<Sources, Error> {
        Sources::parse(model, self.base.as_deref().unwrap_or_default(), self.tokenizer.as_deref().unwrap_or_default())
    }
}

/// A model, with the base and the tokenizer that were named for it.
#[derive(Clone, Debug)]
pub struct Sources {
    pub model: Source,
    base: Option<Source>,
    tokenizer: Option<Source>,
}

/// One source at one revision, with its small files on this machine.
pub(crate) struct Files {
    source: Source,
    pub revision: String,
    pub folder: PathBuf,
    pub names: BTreeSet<String>,
    pub on_hub: Option<(Repo, Snapshot)>,
}

/// Where each part of a model comes from.
struct Plan {
    own: Files,
    /// Only a decision model is a package.
    package: Option<Package>,
    adapter: Option<(Adapter, Files)>,
    /// The source of a borrowed tokenizer. It is `None` if the model uses its own.
    tokenizer: Option<Files>,
}

/// Extracts the model's own revision from one that may also include its base's and its tokenizer's.
pub fn own_revision(revision: &str) -> &str {
    revision.split(REVISION_SEPARATOR).next().unwrap_or_default()
}

impl From<Source> for Sources {
    fn from(model: Source) -> Self {
        Self { model, base: None, tokenizer: None }
    }
}

impl Sources {
    /// An empty `base` or `tokenizer` means that none was given.
    pub fn parse(model: &str, base: &str, tokenizer: &str) -> Result<Self, Error> {
        let optional = |role, name: &str| {
            (!name.is_empty()).then(|| Source::parse(name).map_err(|cause| cause.of(role, name))).transpose()
        };
        Ok(Self {
            model: Source::parse(model)?,
            base: optional("base", base)?,
            tokenizer: optional("tokenizer", tokenizer)?,
        })
    }

    pub(crate) fn is_model_alone(&self) -> bool {
        self.base.is_none() && self.tokenizer.is_none()
    }

    /// Validates the model without downloading its weights. `pinned` is a revision that an earlier call found.
    pub async fn inspect(&self, pinned: Option<&str>) -> Result<Inspected, Error> {
        self.find(pinned, None).boxed().await
    }

    /// Validates the model, then downloads its weights.
    pub async fn fetch(&self, pinned: Option<&str>, on_download: OnDownload) -> Result<Inspected, Error> {
        self.find(pinned, Some(on_download)).boxed().await
    }

    /// Returns a string that changes whenever the model, its base or its tokenizer does.
    pub async fn version(&self) -> Result<String, Error> {
        let mut version = self.model.version().await?;
        let others = match self.plan(None).boxed().await {
            Ok(Plan { adapter, tokenizer, .. }) => {
                Vec::from_iter(adapter.map(|(_, base)| base).into_iter().chain(tokenizer))
            }
            Err(error) if error.is_transient() => return Err(error),
            Err(_) => Vec::new(),
        };
        for files in others {
            version += &files.source.version().await?;
        }
        Ok(version)
    }

    async fn find(&self, pinned: Option<&str>, download: Option<OnDownload>) -> Result<Inspected, Error> {
        match self.model.trained_head()? {
            Some(head) => self.model.find_scorer(head, pinned, download).await,
            None => self.find_network(pinned, download).await,
        }
    }

    /// Resolves a full model or an adapter. Trained scorers go through `find_scorer` instead.
    pub(crate) async fn find_network(
        &self,
        pinned: Option<&str>,
        download: Option<OnDownload>,
    ) -> Result<Inspected, Error> {
        let Plan { own, package, adapter, tokenizer } = self.plan(pinned).await?;
        let mut added_tokens = 0;
        let mut checkpoint = match (&adapter, &package) {
            (None, None) => own.whole(&download).await?,
            (None, Some(package)) => own.backbone(package, &download).await?,
            (Some((adapter, base)), _) => {
                let header = match package {
                    Some(_) => own.headers_in(ADAPTER_FOLDER, &[ADAPTER_WEIGHTS], &download).await?.remove(0),
                    None => own.adapter_header(&download).await?,
                };
                let whole = base.whole(&download).await.map_err(|cause| cause.of("base", &base.source))?;
                let tokens = whole.architecture().vocabulary();
                let merged = whole.with_adapter(adapter, header)?;
                added_tokens = merged.architecture().vocabulary().saturating_sub(tokens);
                merged
            }
        };
        if let Some(package) = &package {
            checkpoint = checkpoint.with_decision_head(package)?;
        }
        let mut warnings = checkpoint.listing().warnings.clone();
        match &tokenizer {
            Some(borrowed) => {
                checkpoint = checkpoint.with_tokenizer(&borrowed.folder, self.template_folder(&own, borrowed))?
            }
            None if !has_tokenizer(&own.names) => return Err(missing_tokenizer(&own.names).into()),
            None if adapter.is_some() || package.is_some() => {
                checkpoint = checkpoint.with_tokenizer(&own.folder, &own.folder)?
            }
            None => {}
        }
        if let Some(borrowed) = tokenizer.as_ref().filter(|_| self.tokenizer.is_none()) {
            warnings.push(format!(
                "it has no tokenizer, so that of {} is used: --tokenizer names another",
                borrowed.source
            ));
            if added_tokens > 0 && adapter.as_ref().is_some_and(|(_, base)| base.source == borrowed.source) {
                warnings
                    .push(format!("it was trained with {added_tokens} more tokens than its base's tokenizer can give"));
            }
        }
        let base = adapter.map(|(_, base)| base);
        let revisions = [Some(&own), base.as_ref(), tokenizer.as_ref()].into_iter().flatten().map(|it| &*it.revision);
        let revision = Vec::from_iter(revisions).join(&REVISION_SEPARATOR.to_string());
        let [base, tokenizer] =
            [base, tokenizer].map(|files| files.map(|files| files.source.pinned_name(&files.revision)));
        Ok(Inspected { revision, checkpoint, base, tokenizer, warnings })
    }

    /// The folder to read the chat template from: the model's own, unless the caller named a tokenizer.
    fn template_folder<'a>(&self, own: &'a Files, borrowed: &'a Files) -> &'a Path {
        if self.tokenizer.is_some() { &borrowed.folder } else { &own.folder }
    }

    async fn plan(&self, pinned: Option<&str>) -> Result<Plan, Error> {
        let mut pins = pinned.into_iter().flat_map(|pinned| pinned.split(REVISION_SEPARATOR));
        let own = Files::of(&self.model, pins.next()).await?;
        if let Some(inner) = own.inner_model() {
            return Err(Error::ModelWithin(inner));
        }
        let (package, mut adapter) = (own.package().await?, None);
        let read = match &package {
            Some(package) if package.has_adapter() => {
                Some(Adapter::read(&own.folder.join(ADAPTER_FOLDER), &own.names_in(ADAPTER_FOLDER)?)?)
            }
            None if Adapter::is_among(&own.names) => {
                if has_whole_weights(&own.names) && self.base.is_none() {
                    return Err(Error::AdapterBesideWeights);
                }
                Some(Adapter::read(&own.folder, &own.names)?)
            }
            _ => None,
        };
        if let Some(read) = read {
            let named = package.as_ref().map_or(read.base(), Package::base);
            let base = self.base.clone().map_or_else(|| base_name::resolve(named, &self.model), Ok)?;
            adapter = Some((read, Files::of(&base, pins.next()).await.map_err(|cause| cause.of("base", &base))?));
        }
        let base = adapter.as_ref().map(|(_, base)| &base.source).or(self.base.as_ref());
        let Some(source) = self.tokenizer.clone().or_else(|| own.tokenizer_to_borrow(base)) else {
            return match adapter.is_some() && !has_tokenizer(&own.names) {
                true => Err(missing_tokenizer(&own.names).into()),
                false => Ok(Plan { own, package, adapter, tokenizer: None }),
            };
        };
        let borrowed = Files::of(&source, pins.next()).await.and_then(|files| match has_tokenizer(&files.names) {
            true => Ok(files),
            false => Err(missing_tokenizer(&files.names).into()),
        });
        Ok(Plan { own, package, adapter, tokenizer: Some(borrowed.map_err(|cause| cause.of("tokenizer", &source))?) })
    }
}

impl Files {
    pub(crate) async fn of(source: &Source, pinned: Option<&str>) -> Result<Self, Error> {
        let (revision, folder, names, on_hub) = match source {
            Source::Folder(folder) => (source.unchanged(pinned)?, folder.clone(), file_names(folder)?, None),
            Source::Hub { repo, revision } => {
                let repo = Repo::new(repo)?;
                let snapshot = repo.snapshot(pinned.or(revision.as_deref())).await?;
                (snapshot.commit.clone(), snapshot.folder.clone(), snapshot.files.clone(), Some((repo, snapshot)))
            }
            Source::BuiltIn(_) | Source::Trained(_) => return Err(Error::NoSuchModel),
        };
        Ok(Self { source: source.clone(), revision, folder, names, on_hub })
    }

    /// If this folder is not a model but has one in a subfolder, as a trainer's output often does, returns that
    /// subfolder.
    fn inner_model(&self) -> Option<PathBuf> {
        let is_model = |folder: &Path| [CONFIG_FILE, ADAPTER_CONFIG].iter().any(|file| folder.join(file).exists());
        let entries = (self.on_hub.is_none() && !is_model(&self.folder)).then(|| self.folder.read_dir().ok())??;
        entries.flatten().map(|entry| entry.path()).filter(|path| is_model(path)).max()
    }

    /// Picks a source for a missing tokenizer: the parent folder, where a trainer saves it once for all checkpoints, or
    /// else the base. A model with a SentencePiece file borrows nothing, even though we cannot read that file.
    fn tokenizer_to_borrow(&self, base: Option<&Source>) -> Option<Source> {
        if has_tokenizer(&self.names) || self.names.contains("tokenizer.model") {
            return None;
        }
        let parent = self.folder.parent().filter(|_| self.on_hub.is_none());
        let parent = parent.and_then(|parent| Source::parse(parent.to_str()?).ok());
        let has_one =
            |it: &Source| matches!(it, Source::Folder(folder) if file_names(folder).is_ok_and(|it| has_tokenizer(&it)));
        parent.filter(has_one).or(base.cloned()).or_else(|| base_name::in_config(&self.folder, &self.source))
    }

    async fn whole(&self, download: &Option<OnDownload>) -> Result<Checkpoint, Error> {
        let Some((repo, snapshot)) = &self.on_hub else { return Ok(Checkpoint::open(&self.folder)?) };
        let checkpoint = repo.inspect(snapshot).await?;
        let Some(on_download) = download else { return Ok(checkpoint) };
        repo.download(&self.revision, &Vec::from_iter(checkpoint.listing().shards()), on_download).await?;
        // Reopen it, since only the weights show whether a stored output head is just a copy of the embedding.
        Ok(Checkpoint::open(&self.folder)?)
    }

    async fn adapter_header(&self, download: &Option<OnDownload>) -> Result<Header, Error> {
        match (&self.on_hub, download) {
            (Some((repo, snapshot)), None) => return repo.header(snapshot, ADAPTER_WEIGHTS).await,
            (Some((repo, _)), Some(on_download)) => {
                repo.download(&self.revision, &[ADAPTER_WEIGHTS], on_download).await?
            }
            (None, _) => {}
        }
        Ok(Header::read(&self.folder, ADAPTER_WEIGHTS)?)
    }
}
