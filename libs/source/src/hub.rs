//! One repo on the hub. `hf-hub` reads `HF_TOKEN`, `HF_ENDPOINT` and the cache's location from the environment.

use std::collections::BTreeSet;

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt};
use gauntlet_checkpoint::{ADAPTER_CONFIG, Checkpoint, Header, Listing, MANIFEST_FILE, SUPPORT_FILES, WEIGHTS_INDEX};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel, split_id};

use crate::{Error, Inspected};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest silence within a response.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);
const INSPECT_TIMEOUT: Duration = Duration::from_secs(300);
const PARALLEL_REQUESTS: usize = 8;

pub fn is_small_file(file: &str) -> bool {
    SUPPORT_FILES.contains(&file) || [WEIGHTS_INDEX, MANIFEST_FILE, ADAPTER_CONFIG].contains(&file)
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub struct Repo {
    pub(crate) api: HFRepository<RepoTypeModel>,
    /// The repo's folder in the hub's cache.
    pub(crate) cache: PathBuf,
}

impl Repo {
    pub fn new(id: &str) -> Result<Self, Error> {
        let http = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT).build();
        let client = HFClient::builder().client(http.map_err(HFError::from)?).retry_max_attempts(2).build()?;
        let (owner, name) = split_id(id);
        Ok(Self { api: client.model(owner, name), cache: client.cache_dir().join(format!("models--{owner}--{name}")) })
    }

    pub async fn inspect(&self, revision: Option<&str>) -> Result<Inspected, Error> {
        let revision = revision.unwrap_or("main");
        let cached = self.cached(revision);
        let offline =
            std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| matches!(value.to_lowercase().as_str(), "1" | "true"));
        if offline {
            return cached
                .ok_or_else(|| Error::Refused("it is not in the hub's cache, and HF_HUB_OFFLINE is set".into()));
        }
        match (within(INSPECT_TIMEOUT, self.inspect_online(revision)).await, cached) {
            (Err(Error::HubFailed(_)), Some(cached)) => Ok(cached),
            (result, _) => result,
        }
    }

    /// The revision, if the cache holds the whole of it.
    fn cached(&self, revision: &str) -> Option<Inspected> {
        let commit =
            std::fs::read_to_string(self.cache.join("refs").join(revision)).unwrap_or_else(|_| revision.to_owned());
        let checkpoint = Checkpoint::open(&self.snapshot(commit.trim())).ok()?;
        Some(Inspected { revision: commit.trim().to_owned(), checkpoint })
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache.join("snapshots").join(commit)
    }

    pub async fn support_files(&self, revision: &str) -> Result<PathBuf, Error> {
        let commit = match self.cached(revision) {
            Some(cached) => cached.revision,
            None => within(INSPECT_TIMEOUT, self.fetch_small_files(revision)).await?.0,
        };
        Ok(self.snapshot(&commit))
    }

    /// Returns the revision's commit, and the names of all its files.
    async fn fetch_small_files(&self, revision: &str) -> Result<(String, BTreeSet<String>), Error> {
        let look_up = |revision| Box::pin(self.api.info().revision(revision).send());
        let info = within(LOOKUP_TIMEOUT, async {
            match look_up(revision).await {
                // Some mirrors know a commit only as the head of the main branch.
                Err(unknown @ (HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. }))
                    if is_commit(revision) =>
                {
                    Ok(look_up("main")
                        .await
                        .ok()
                        .filter(|head| head.sha.as_deref() == Some(revision))
                        .ok_or(unknown)?)
                }
                found => Ok(found?),
            }
        });
        let info = info.await?;
        let commit = info.sha.filter(|sha| is_commit(sha));
        let commit = commit.ok_or_else(|| Error::HubFailed("it named no commit".into()))?;
        let names = info.siblings.unwrap_or_default().into_iter().map(|file| file.rfilename);
        let files: BTreeSet<String> = names.filter(|file| !file.contains('/')).collect();

        let small = files.iter().filter(|file| is_small_file(file));
        futures::future::try_join_all(
            small.map(|file| self.api.download_file().filename(file).revision(&commit).send()),
        )
        .await?;
        Ok((commit, files))
    }

    async fn inspect_online(&self, revision: &str) -> Result<Inspected, Error> {
        let (commit, files) = self.fetch_small_files(revision).await?;
        let folder = self.snapshot(&commit);
        let listing = Listing::read(&folder, &files)?;
        let reads: Vec<_> = listing.shards().into_iter().map(|shard| self.header(&folder, &commit, shard)).collect();
        let headers: Vec<_> = futures::stream::iter(reads).buffered(PARALLEL_REQUESTS).try_collect().await?;
        let checkpoint = Checkpoint::assemble(listing, &headers)?;
        if revision != commit {
            self.remember(revision, &commit)?;
        }
        Ok(Inspected { revision: commit, checkpoint })
    }

    /// Files are fetched by commit, so the cache must be told which commit the revision stood for.
    fn remember(&self, revision: &str, commit: &str) -> Result<(), gauntlet_checkpoint::Error> {
        let path = self.cache.join("refs").join(revision);
        if std::fs::read_to_string(&path).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        let written =
            path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(&path, commit));
        written.map_err(gauntlet_checkpoint::Error::io(&path))
    }

    async fn header(&self, folder: &Path, commit: &str, shard: &str) -> Result<Header, Error> {
        if folder.join(shard).is_file() {
            return Ok(Header::read(folder, shard)?);
        }
        // The download is dropped as soon as the header has come.
        let (size, mut body) = self.api.download_file_stream().filename(shard).revision(commit).send().await?;
        let size = size.unwrap_or(u64::MAX);
        let (mut bytes, mut wanted) = (Vec::new(), Header::PREFIX_BYTES.min(size));
        loop {
            while (bytes.len() as u64) < wanted {
                bytes.extend(body.try_next().await?.ok_or_else(|| Error::HubFailed(format!("{shard} ended early")))?);
            }
            wanted = Header::end(shard, &bytes, size)?;
            if let Some(json) = bytes.get(Header::PREFIX_BYTES as usize..wanted as usize) {
                return Ok(Header::parse(shard, json, size)?);
            }
        }
    }
}

/// The hub client's futures are large. Unboxed, each caller's would hold them again.
fn within<T>(limit: Duration, work: impl Future<Output = Result<T, Error>>) -> impl Future<Output = Result<T, Error>> {
    let late = move |_| Error::HubFailed(format!("no answer within {} s", limit.as_secs()));
    tokio::time::timeout(limit, Box::pin(work)).map(move |outcome| outcome.map_err(late)?)
}

impl From<HFError> for Error {
    fn from(error: HFError) -> Self {
        const HINT: &str = "set HF_TOKEN to a token that may read it";
        match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context } => {
                Self::Refused(match context.error_code.as_deref() {
                    Some("GatedRepo") => format!("the repo is gated: accept its terms on the hub, and {HINT}"),
                    // The hub does not tell strangers whether a repo exists.
                    _ => format!(
                        "the hub answered {}: the repo does not exist, or is private or gated ({HINT})",
                        context.status
                    ),
                })
            }
            HFError::RepoNotFound { context, .. } | HFError::RevisionNotFound { context, .. } => {
                let cause = match context.as_ref().and_then(|context| context.error_code.as_deref()) {
                    Some("RepoNotFound") => "the hub has no such repo",
                    Some("RevisionNotFound") => "the repo has no such revision",
                    _ => "the hub has no such repo or revision",
                };
                Self::Refused(cause.into())
            }
            HFError::EntryNotFound { path, .. } => gauntlet_checkpoint::Error::MissingFile(path).into(),
            HFError::Url(error) => Self::HubFailed(format!("HF_ENDPOINT is not a URL: {error}")),
            HFError::Request { source, .. } => {
                let causes = std::iter::successors(Some(&source as &dyn std::error::Error), |error| error.source());
                let host = source.url().map(|url| format!("{}: ", url.authority())).unwrap_or_default();
                Self::HubFailed(format!("{host}{}", causes.last().unwrap_or(&source)))
            }
            other => Self::HubFailed(other.to_string()),
        }
    }
}
